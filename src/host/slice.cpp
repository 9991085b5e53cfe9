#include "host/slice.h"

#include <numeric>

#include "base/fail.h"
#include "codec/crc64.h"
#include "codec/lanes.h"
#include "patch/digest.h"

namespace pulse {
namespace {

// Numbers each run as a tensor, so that `read_range_crcs` gives a CRC for each.
class RunsAsTensors final : public Tensors {
 public:
  explicit RunsAsTensors(const Tensors& held) : held_(held) {}

  [[nodiscard]] ByteView read(size_t run, uint64_t offset, MutableByteView scratch) const override {
    return held_.read(slices[run], offset, scratch);
  }
  [[nodiscard]] const TensorMemory* memory(size_t run) const override {
    return held_.memory(slices[run]);
  }

  std::vector<size_t> slices;  // The one that each run is in.
  std::vector<Range> ranges;

 private:
  const Tensors& held_;
};

}  // namespace

Slice Slice::of(size_t tensor, uint64_t tensor_bytes, std::span<const uint64_t> shape,
                const Box& box) {
  const uint64_t elements = std::reduce(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
  if (box.size() != shape.size() || elements == 0 || tensor_bytes % elements != 0) {
    fail(Code::kInvalidArgument, "a slice does not have its tensor's dimensions");
  }
  uint64_t step = tensor_bytes / elements;
  Slice slice{tensor, 0, step, {}};
  for (size_t i = shape.size(); i-- > 0; step *= shape[i]) {
    const auto [begin, end] = box[i];
    if (begin >= end || end > shape[i]) {
      fail(Code::kInvalidArgument, "a slice is empty, or lies outside its tensor");
    }
    slice.offset += begin * step;
    if (slice.axes.empty() && slice.run == step) {
      slice.run *= end - begin;
    } else if (end - begin > 1) {
      slice.axes.insert(slice.axes.begin(), {end - begin, step});
    }
  }
  return slice;
}

uint64_t Slice::bytes() const {
  uint64_t total = run;
  for (const Axis& axis : axes) total *= axis.count;
  return total;
}

uint64_t Slice::to_tensor(uint64_t at) const {
  uint64_t position = offset + at % run;
  uint64_t number = at / run;
  for (size_t i = axes.size(); i-- > 0; number /= axes[i].count) {
    position += number % axes[i].count * axes[i].step;
  }
  return position;
}

std::optional<uint64_t> Slice::from_tensor(uint64_t position) const {
  if (position < offset) return std::nullopt;
  uint64_t rest = position - offset;
  uint64_t number = 0;
  for (const Axis& axis : axes) {
    if (rest / axis.step >= axis.count) return std::nullopt;
    number = number * axis.count + rest / axis.step;
    rest %= axis.step;
  }
  return rest < run ? std::optional(number * run + rest) : std::nullopt;
}

void Slice::write(ByteWriter& out) const {
  for (const uint64_t number : {uint64_t{tensor}, offset, run, uint64_t{axes.size()}}) {
    out.varint(number);
  }
  for (const Axis& axis : axes) out.fixed(axis);
}

Slice Slice::read(ByteReader& in) {
  Slice slice{in.varint(), in.varint(), in.varint(), {}};
  slice.axes.resize(in.count(sizeof(Axis)));
  for (Axis& axis : slice.axes) axis = in.fixed<Axis>();
  return slice;
}

// The source may decode on demand, so it is read in large pieces and not run by run.
ByteView SlicedTensors::read(size_t slice, uint64_t offset, MutableByteView scratch) const {
  const Slice& from = slices_[slice];
  if (from.axes.empty()) return whole_.read(from.tensor, from.offset + offset, scratch);
  const uint64_t last = from.to_tensor(offset + scratch.size() - 1);
  Scratch buffer;
  ByteView piece;
  uint64_t piece_begin = 0;
  for (uint64_t done = 0; done < scratch.size();) {
    const uint64_t position = from.to_tensor(offset + done);
    if (position >= piece_begin + piece.size()) {
      piece_begin = position;
      const uint64_t end = next_edge(position, kPieceBytes, last + 1);
      piece = whole_.read(from.tensor, position, buffer.take(end - position));
    }
    const ByteView rest = piece.subspan(position - piece_begin);
    const uint64_t size = std::min<uint64_t>(rest.size(), from.run - (offset + done) % from.run);
    std::memcpy(&scratch[done], rest.data(), size);
    done += size;
  }
  return scratch;
}

std::vector<Bytes> changes_in_slice(const ListOfCell& list_of, Dtype dtype, const Slice& slice,
                                    const Range& part) {
  std::vector<ByteWriter> lists((part.size() + kCellBytes - 1) / kCellBytes);
  const uint64_t first = slice.to_tensor(part.begin) / kCellBytes * kCellBytes;
  const uint64_t last = slice.to_tensor(part.end - 1);
  codec::with_lane_type(lane_format(dtype).bytes, [&]<typename Lane>(Lane) {
    using Change = cuda::Change<Lane>;
    for (uint64_t cell = first; cell <= last; cell += kCellBytes) {
      const ByteView list = list_of({slice.tensor, cell, cell + kCellBytes});
      for (size_t i = 0; i < list.size(); i += sizeof(Change)) {
        auto change = load<Change>(&list[i]);
        const std::optional<uint64_t> at = slice.from_tensor(cell + change.lane * sizeof(Lane));
        if (!at || *at < part.begin || *at >= part.end) continue;
        change.lane = *at % kCellBytes / sizeof(Lane);
        lists[(*at - part.begin) / kCellBytes].fixed(change);
      }
    }
  });
  std::vector<Bytes> taken;
  taken.reserve(lists.size());
  for (ByteWriter& list : lists) taken.push_back(list.take());
  return taken;
}

// The CRC of a concatenation is the XOR of its parts' CRCs, each shifted by the bytes after it.
std::vector<uint64_t> crc_shares(const Tensors& held, std::span<const Slice> slices,
                                 std::span<const uint64_t> tensor_bytes, const RunOptions& run) {
  // Few, since each rank's heap keeps the memory that their records took.
  constexpr size_t kRunsAtOnce = 1 << 12;
  std::vector<uint64_t> shares(slices.size());
  std::vector<uint64_t> ends(slices.size());  // In the tensor, of the runs added so far.
  RunsAsTensors runs(held);
  const auto add_runs = [&] {
    const std::vector<uint64_t> crcs = read_range_crcs(runs, runs.ranges, runs.ranges.size(), run);
    for (const Range& range : runs.ranges) {
      const size_t i = runs.slices[range.tensor];
      const uint64_t end = slices[i].to_tensor(range.begin) + range.size();
      shares[i] = codec::crc64_combine(shares[i], crcs[range.tensor], end - ends[i]);
      ends[i] = end;
    }
    runs.slices.clear();
    runs.ranges.clear();
  };
  for (size_t i = 0; i < slices.size(); ++i) {
    for (uint64_t at = 0, size = slices[i].bytes(); at < size; at += slices[i].run) {
      runs.ranges.push_back({runs.slices.size(), at, at + slices[i].run});
      runs.slices.push_back(i);
      if (runs.slices.size() == kRunsAtOnce) add_runs();
    }
  }
  add_runs();
  for (size_t i = 0; i < slices.size(); ++i) {
    shares[i] = codec::crc64_combine(shares[i], 0, tensor_bytes[slices[i].tensor] - ends[i]);
  }
  return shares;
}

}  // namespace pulse
