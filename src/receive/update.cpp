#include "receive/update.h"

#include <unistd.h>

#include "base/fail.h"

namespace pulse {
namespace {

template <typename T>
void append(Bytes& bytes, size_t place, T value) {
  store(&bytes[place * sizeof(T)], value);
}

void add_staged(SparseChanges& out, const StagedChanges& staged, const Range& range, Dtype dtype) {
  size_t count = 0;
  for (const StagedChanges::Cell& cell : staged.cells(range)) count += cell.count;
  with_lane_type(dtype, [&]<typename Lane>(Lane) {
    out.indices.resize(count);
    out.values.resize(count * sizeof(Lane));
    out.previous.resize(count * sizeof(Lane));
    size_t place = 0;
    for (const StagedChanges::Cell& cell : staged.cells(range)) {
      const auto* changes = reinterpret_cast<const StagedChanges::Change<Lane>*>(cell.changes);
      for (const auto& change : std::span(changes, cell.count)) {
        out.indices[place] = static_cast<int64_t>(cell.range.begin / sizeof(Lane) + change.lane);
        append(out.values, place, change.after);
        append(out.previous, place++, change.before);
      }
    }
  });
}

// Lanes come in order, so the two of an 8-byte element are side by side.
void add_blind(SparseChanges& out, const Replay& replay, const Range& range, Dtype dtype) {
  const unsigned lane_bytes = lane_format(dtype).bytes;
  const unsigned lanes_in_element = element_bytes(dtype) / lane_bytes;
  Replay::Cursor cursor(replay);
  for (uint64_t at = range.begin, end = 0; at < range.end; at = end) {
    end = next_edge(at, kCellBytes, range.end);
    const codec::Changes changes = cursor.blind_delta({range.tensor, at, end});
    for (size_t i = 0; i < changes.lanes.size(); ++i) {
      if (i % lanes_in_element == 0) {
        out.indices.push_back(
            static_cast<int64_t>((at / lane_bytes + changes.lanes[i]) / lanes_in_element));
      }
      const auto* value = reinterpret_cast<const uint8_t*>(&changes.values[i]);
      out.values.insert(out.values.end(), value, value + lane_bytes);
    }
  }
}

}  // namespace

const Weights& Update::Impl::Source::weights() const {
  return mirror ? *mirror : static_cast<const Weights&>(download->replay());
}

const Update::Impl::Source& Update::Impl::live(std::optional<size_t> tensor) const {
  if (::getpid() != process)
    fail(Code::kInvalidArgument, "an update cannot be used in a forked child");
  if (!source) {
    fail(Code::kInvalidArgument,
         "the update to version {} has lapsed, as its subscriber has moved on", position.version);
  }
  if (tensor) layout->check_range(*tensor, 0, 0);
  return *source;
}

bool Update::Impl::builds_on_engine(size_t tensor) const {
  return !source->mirror && source->download->replay().chain().ancestor(tensor);
}

const Arrival& Update::arrival() const { return impl_->arrival; }
const std::vector<TensorInfo>& Update::layout() const { return impl_->layout->tensors(); }
const Aliases& Update::aliases() const { return impl_->layout->aliases(); }
Update::Change Update::change(size_t tensor) const { return impl_->live(tensor).changes[tensor]; }

SideFiles Update::side_files() const {
  SideFiles files;
  for (const FileEntry& file : impl_->layout->files()) {
    if (!file.holds_tensors) files[file.path] = *file.content;
  }
  return files;
}

SparseChanges Update::changes(size_t tensor, uint64_t begin, uint64_t end) const {
  const Impl::Source& source = impl_->live(tensor);
  const TensorInfo& info = layout()[tensor];
  const uint64_t size = impl_->layout->bytes(tensor);
  if (begin > end || end > size || (begin % kCellBytes != 0 && begin != size) ||
      (end % kCellBytes != 0 && end != size)) {
    fail(Code::kInvalidArgument, "bytes {} to {} of tensor {} do not lie on its grid of {} bytes",
         begin, end, quote(info.name), kCellBytes);
  }
  if (source.changes[tensor] == Change::kWhole) {
    fail(Code::kInvalidArgument, "tensor {} changed whole, so it must be read", quote(info.name));
  }
  SparseChanges found;
  if (source.staged) {
    add_staged(found, *source.staged, {tensor, begin, end}, info.dtype);
  } else if (source.changes[tensor] == Change::kSparse) {
    add_blind(found, source.download->replay(), {tensor, begin, end}, info.dtype);
  }
  return found;
}

bool Update::readable(size_t tensor) const {
  const Impl::Source& source = impl_->live(tensor);
  if (!impl_->builds_on_engine(tensor)) return true;
  return source.target && !impl_->committed && !impl_->written[tensor];
}

void Update::read(size_t tensor, uint64_t offset, MutableByteView out) const {
  if (!readable(tensor)) {
    fail(Code::kInvalidArgument,
         "tensor {} cannot be read: the subscriber has no mirror, and the old weights are not at "
         "hand",
         quote(layout()[tensor].name));
  }
  impl_->layout->check_range(tensor, offset, out.size());
  if (out.empty()) return;
  const ByteView bytes = impl_->source->weights().read(tensor, offset, out);
  if (bytes.data() != out.data()) std::memcpy(out.data(), bytes.data(), out.size());
}

bool Update::same_bytes(size_t tensor, size_t other) const {
  const Impl::Source& source = impl_->live(std::max(tensor, other));
  const uint64_t size = impl_->layout->bytes(tensor);
  if (tensor == other) return true;
  if (size != impl_->layout->bytes(other)) return false;
  if (!source.crcs.empty()) return source.crcs[tensor] == source.crcs[other];
  // With no base, two tensors that were tied stay so if they take the same changes.
  if (change(tensor) != change(other) || change(tensor) == Change::kWhole) return false;
  for (uint64_t at = 0, end = 0; at < size; at = end) {
    end = next_edge(at, 16 * kWindowBytes, size);
    const SparseChanges ours = changes(tensor, at, end);
    const SparseChanges theirs = changes(other, at, end);
    if (ours.indices != theirs.indices || ours.values != theirs.values) return false;
  }
  return true;
}

void Update::commit() {
  impl_->live().engine->holds = impl_->position;
  impl_->committed = true;
}

void Update::discard() {
  // One that is not committed may be staged again as it is.
  if (impl_->committed && ::getpid() == impl_->process) impl_->source.reset();
}

}  // namespace pulse
