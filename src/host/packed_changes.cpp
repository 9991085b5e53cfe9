#include "host/packed_changes.h"

#include <atomic>

#include "base/parallel.h"
#include "codec/lanes.h"

namespace pulse {
namespace {

// A change is its distance from the lane before it, its new value and any old value. The distance
// is the sum of its bytes, the last of which is below this.
constexpr uint8_t kLongGap = 255;

size_t most_packed_bytes(const StagedChanges::Cell& cell, Dtype dtype) {
  return ChangeArray::bytes_for(dtype, cell.count) + cell.range.size() / kLongGap;
}

// Packs cells for one thread.
class Packer {
 public:
  explicit Packer(const StagedChanges& staged) : reader_(staged), keeps_old_(staged.has_base()) {}

  // The result lasts until the next call.
  template <typename Lane>
  ByteView pack(const StagedChanges::Cell& cell, Dtype dtype) {
    using Change = cuda::Change<Lane>;
    const ByteView list = reader_.list(cell).bytes();
    const size_t lanes = cell.range.size() / sizeof(Lane);
    // A list is in no order. Marking its lanes sorts it in linear time.
    marks_.assign(lanes / 64 + 1, 0);
    if (places_.size() < lanes) places_.resize(lanes);
    for (uint32_t at = 0; at < list.size(); at += sizeof(Change)) {
      const uint32_t lane = load<Change>(&list[at]).lane;
      marks_[lane / 64] |= uint64_t{1} << lane % 64;
      places_[lane] = at;
    }
    uint8_t* const start = packed_.take(most_packed_bytes(cell, dtype)).data();
    uint8_t* out = start;
    uint32_t last_lane = 0;
    for (size_t word = 0; word < marks_.size(); ++word) {
      for (uint64_t rest = marks_[word]; rest != 0; rest &= rest - 1) {
        const auto change = load<Change>(&list[places_[word * 64 + std::countr_zero(rest)]]);
        uint32_t gap = change.lane - std::exchange(last_lane, change.lane);
        for (; gap >= kLongGap; gap -= kLongGap) *out++ = kLongGap;
        *out++ = static_cast<uint8_t>(gap);
        store(out, change.after);
        if (keeps_old_) store(out + sizeof(Lane), change.before);
        out += sizeof(Lane) << keeps_old_;
      }
    }
    return {start, out};
  }

 private:
  StagedChanges::Reader reader_;
  bool keeps_old_;
  std::vector<uint64_t> marks_;
  std::vector<uint32_t> places_;  // Of each marked lane's change, in the list.
  Scratch packed_;
};

}  // namespace

PackedChanges::PackedChanges(const StagedChanges& staged, const Layout& layout, unsigned threads)
    : has_old_values_(staged.has_base()) {
  std::vector<const StagedChanges::Cell*> cells;
  uint64_t most_bytes = 0;
  for (const Range& whole : whole_tensors(layout)) {
    const Dtype dtype = layout.tensors()[whole.tensor].dtype;
    Tensor& tensor = tensors_.emplace_back(Tensor{staged.kind(whole.tensor), dtype, {}});
    if (tensor.kind != StagedChanges::Kind::kSparse) continue;
    tensor.cells.resize(whole.end / kCellBytes + 1);
    for (const StagedChanges::Cell& cell : staged.cells(whole)) {
      cells.push_back(&cell);
      most_bytes += most_packed_bytes(cell, dtype);
    }
  }
  // The pages that are left over are never touched, and so take no memory.
  const MutableByteView room = memory_.emplace(Pages::anonymous(most_bytes)).bytes();
  std::atomic<uint64_t> used = 0;
  std::deque<Packer> packers;
  while (packers.size() < thread_count(threads)) packers.emplace_back(staged);
  parallel_for(cells.size(), packers.size(), [&](unsigned worker, size_t number) {
    const StagedChanges::Cell& cell = *cells[number];
    const Dtype dtype = tensors_[cell.range.tensor].dtype;
    const ByteView packed = codec::with_lane_type(
        lane_format(dtype).bytes,
        [&]<typename Lane>(Lane) { return packers[worker].pack<Lane>(cell, dtype); });
    const MutableByteView kept = room.subspan(used.fetch_add(packed.size()), packed.size());
    std::ranges::copy(packed, kept.begin());
    tensors_[cell.range.tensor].cells[cell.range.begin / kCellBytes] = {kept, cell.count};
  });
}

ByteView PackedChanges::unpack(const Range& cell, Scratch& scratch) const {
  const Tensor& tensor = tensors_[cell.tensor];
  const Cell& found = tensor.cells[cell.begin / kCellBytes];
  const MutableByteView list = scratch.take(ChangeArray::bytes_for(tensor.dtype, found.count));
  codec::with_lane_type(lane_format(tensor.dtype).bytes, [&]<typename Lane>(Lane) {
    const uint8_t* in = found.packed.data();
    cuda::Change<Lane> change{};
    for (size_t at = 0; at < list.size(); at += sizeof(change)) {
      for (; *in == kLongGap; ++in) change.lane += kLongGap;
      change.lane += *in++;
      change.after = load<Lane>(in);
      if (has_old_values_) change.before = load<Lane>(in + sizeof(Lane));
      in += sizeof(Lane) << has_old_values_;
      store(&list[at], change);
    }
  });
  return list;
}

}  // namespace pulse
