#include "sliced/staged_slices.h"

#include <atomic>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/crc64.h"

namespace pulse {
namespace {

using Change = Update::Change;

// Reads one tensor, whatever its number.
class OneTensor final : public Tensors {
 public:
  using Read = std::function<ByteView(uint64_t, MutableByteView)>;
  explicit OneTensor(Read read) : read_(std::move(read)) {}

  [[nodiscard]] ByteView read(size_t /*tensor*/, uint64_t offset,
                              MutableByteView scratch) const override {
    return read_(offset, scratch);
  }

 private:
  Read read_;
};

}  // namespace

Range cells_around(const Slice& slice, const Layout& version) {
  const uint64_t last = slice.to_tensor(slice.bytes() - 1);
  return {slice.tensor, slice.offset / kCellBytes * kCellBytes,
          next_edge(last, kCellBytes, version.bytes(slice.tensor))};
}

StagedSlices::StagedSlices(SlicedModel model, const Decoded& mirror, const RunOptions& run)
    : model_(std::move(model)),
      placed_(model_.place(mirror.weights->layout())),
      version_(*mirror.weights),
      listed_are_readable_(true),
      copies_(placed_.slices.size()) {
  std::vector<Range> sparse;
  for (const Slice& slice : placed_.slices) {
    if (mirror.kind(slice.tensor) == Change::kSparse)
      sparse.push_back({kinds_.size(), 0, slice.bytes()});
    kinds_.push_back(mirror.kind(slice.tensor));
  }
  std::mutex mutex;
  for_each_piece(sparse, 4 * kPieceBytes, run, "", [&](unsigned, const Range& piece) {
    StagedChanges::Reader reader(*mirror.changes);
    const auto list_of = [&](const Range& cell) {
      const std::span<const StagedChanges::Cell> found = mirror.changes->cells(cell);
      return found.empty() ? ByteView() : reader.list(found[0]).bytes();
    };
    std::vector<Bytes> lists =
        changes_in_slice(list_of, dtype_of(piece.tensor), placed_.slices[piece.tensor], piece);
    const std::lock_guard lock(mutex);
    for (size_t i = 0; i < lists.size(); ++i) {
      const uint64_t begin = piece.begin + i * kCellBytes;
      const Range cell{piece.tensor, begin, next_edge(begin, kCellBytes, piece.end)};
      if (!lists[i].empty()) lists_.emplace_back(cell, std::move(lists[i]));
    }
  });
  finish({}, run);
}

StagedSlices::StagedSlices(SlicedModel model, const Replay& replay, const RunOptions& run)
    : model_(std::move(model)),
      placed_(model_.place(replay.layout())),
      version_(replay),
      listed_are_readable_(false),
      copies_(placed_.slices.size()) {
  for (size_t i = 0; i < placed_.slices.size(); ++i) {
    const bool can_list = fills_its_cells(i) && element_bytes(dtype_of(i)) <= sizeof(uint32_t) &&
                          replay.chain().ancestor(placed_.slices[i].tensor);
    kinds_.push_back(can_list ? Change::kSparse : Change::kWhole);
  }
  Extents listed = list_changes(replay, run);
  copy_cells(replay, run);
  finish(std::move(listed), run);
}

Dtype StagedSlices::dtype_of(size_t slice) const { return placed_.layout->tensors()[slice].dtype; }

bool StagedSlices::fills_its_cells(size_t slice) const {
  const Slice& own = placed_.slices[slice];
  return own.bytes() == cells_around(own, *placed_.version).size();
}

// Returns the new CRCs of the slices that stay kSparse. One whose lists outgrow it becomes kWhole.
Extents StagedSlices::list_changes(const Replay& replay, const RunOptions& run) {
  std::vector<Range> wanted = whole_tensors(*placed_.layout);
  std::erase_if(wanted, [&](const Range& all) { return kinds_[all.tensor] != Change::kSparse; });
  std::vector<Replay::Cursor> cursors = replay.cursors(run);
  std::vector<Scratch> scratch(cursors.size());
  std::vector<Extents> crcs(cursors.size());
  std::vector<std::atomic<uint64_t>> list_bytes(kinds_.size());
  const auto is_outgrown = [&](size_t slice) {
    return list_bytes[slice] > placed_.layout->bytes(slice);
  };
  std::mutex mutex;
  for_each_piece(wanted, kCellBytes, run, "apply", [&](unsigned worker, const Range& cell) {
    if (is_outgrown(cell.tensor)) return;
    const Slice& slice = placed_.slices[cell.tensor];
    const Range source{slice.tensor, slice.offset + cell.begin, slice.offset + cell.end};
    const ByteView before = replay.base()->read(replay.chain().ancestor(slice.tensor).value(),
                                                source.begin, scratch[worker].take(cell.size()));
    const codec::Changes changes = cursors[worker].changes_from(source, before);
    add_extent(crcs[worker], {cell, changes.crcs.after});
    if (changes.lanes.empty()) return;
    Bytes list(ChangeArray::bytes_for(dtype_of(cell.tensor), changes.lanes.size()));
    ChangeArray(dtype_of(cell.tensor), list.data(), changes.lanes.size())
        .fill(changes.lanes, changes.values, before.data());
    list_bytes[cell.tensor] += list.size();
    const std::lock_guard lock(mutex);
    lists_.emplace_back(cell, std::move(list));
  });
  for (const Range& all : wanted) {
    if (is_outgrown(all.tensor)) kinds_[all.tensor] = Change::kWhole;
  }
  Extents listed = joined(crcs);
  std::erase_if(listed, [&](const Extent& extent) { return is_outgrown(extent.range.tensor); });
  std::erase_if(lists_, [&](const List& list) { return is_outgrown(list.first.tensor); });
  return listed;
}

// A whole slice is copied if writing it would destroy the old bytes that it is decoded from, or if
// the next version will need the rest of its cells. Any other is decoded again when it is written.
void StagedSlices::copy_cells(const Replay& replay, const RunOptions& run) {
  std::vector<Range> wanted;
  for (size_t i = 0; i < kinds_.size(); ++i) {
    const Range cells = cells_around(placed_.slices[i], *placed_.version);
    if (kinds_[i] != Change::kWhole) continue;
    if (fills_its_cells(i) && !replay.chain().ancestor(cells.tensor)) continue;
    copies_[i] = std::make_shared<Bytes>(cells.size());
    wanted.push_back({i, 0, cells.size()});
  }
  std::vector<Replay::Cursor> cursors = replay.cursors(run);
  for_each_piece(wanted, kCellBytes, run, "apply", [&](unsigned worker, const Range& cell) {
    const Range cells = cells_around(placed_.slices[cell.tensor], *placed_.version);
    cursors[worker].read({cells.tensor, cells.begin + cell.begin, cells.begin + cell.end},
                         MutableByteView(*copies_[cell.tensor]).subspan(cell.begin, cell.size()));
  });
}

void StagedSlices::finish(Extents known, const RunOptions& run) {
  const std::vector<uint64_t> crcs = read_crcs(*this, run, std::move(known));
  for (size_t i = 0; i < crcs.size(); ++i) {
    const Slice& slice = placed_.slices[i];
    const uint64_t size = placed_.version->bytes(slice.tensor);
    if (slice.axes.empty()) {
      shares_.push_back(codec::crc64_combine(crcs[i], 0, size - slice.offset - slice.run));
      continue;
    }
    Slice alone = slice;
    alone.tensor = 0;
    const OneTensor held([&](uint64_t at, MutableByteView out) { return read(i, at, out); });
    shares_.push_back(crc_shares(held, {&alone, 1}, {&size, 1}, run)[0]);
  }
  std::vector<StagedChanges::Cell> cells;
  for (auto& [cell, list] : lists_) {
    const size_t count = list.size() / ChangeArray::bytes_for(dtype_of(cell.tensor), 1);
    cells.push_back({cell, static_cast<uint32_t>(count), list.data()});
  }
  decoded_ = {this, nullptr, crcs,
              std::make_unique<StagedChanges>(placed_.layout, kinds_, std::move(cells))};
}

std::shared_ptr<const Bytes> StagedSlices::shared_cells(size_t slice) const {
  return fills_its_cells(slice) ? nullptr : copies_[slice];
}

ByteView StagedSlices::read(size_t slice, uint64_t offset, MutableByteView scratch) const {
  if (kinds_[slice] != Change::kWhole && !listed_are_readable_) {
    fail(Code::kWrongBase,
         "tensor {} is not as this update expects, and there is no mirror to rewrite it from; "
         "stage again, which loads it in full",
         quote(placed_.version->tensors()[placed_.slices[slice].tensor].name));
  }
  if (!copies_[slice]) return SlicedTensors(version_, placed_.slices).read(slice, offset, scratch);
  const uint64_t first = cells_around(placed_.slices[slice], *placed_.version).begin;
  const OneTensor copy([&](uint64_t at, MutableByteView out) {
    return ByteView(*copies_[slice]).subspan(at - first, out.size());
  });
  return SlicedTensors(copy, placed_.slices).read(slice, offset, scratch);
}

}  // namespace pulse
