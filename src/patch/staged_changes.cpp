#include "patch/staged_changes.h"

#include <algorithm>
#include <atomic>
#include <tuple>

#include "base/parallel.h"
#include "codec/crc64.h"

namespace pulse {
namespace {

using Cell = StagedChanges::Cell;
template <typename Lane>
using Change = StagedChanges::Change<Lane>;

// The most that one byte of weights can take.
constexpr uint64_t kWorstFactor = sizeof(Change<uint8_t>);

uint64_t default_budget(const Layout& layout) {
  constexpr uint64_t kShare = 20;
  return std::max(128 * kMiB, layout.total_bytes() / kShare);
}

// One thread's results.
struct Collected {
  std::vector<Pages> blocks;
  MutableByteView room;
  std::vector<Cell> cells;
  Scratch scratch;

  uint8_t* allocate(size_t bytes, uint64_t block_bytes) {
    if (bytes > room.size()) room = blocks.emplace_back(Pages::anonymous(block_bytes)).bytes();
    return std::exchange(room, room.subspan(bytes)).data();
  }
};

template <typename Lane>
void record(const Replay::Delta& delta, uint8_t* memory) {
  auto* out = reinterpret_cast<Change<Lane>*>(memory);
  const uint8_t* before = delta.before.data();
  const uint32_t* values = delta.changes.values.data();
  for (const uint32_t lane : delta.changes.lanes) {
    *out++ = {lane, load<Lane>(before + lane * sizeof(Lane)), static_cast<Lane>(*values++)};
  }
}

// Each write misses the cache, so lines are asked for well ahead: into L2, which can wait for more.
template <typename Lane>
bool write_cell(const Cell& cell, uint8_t* target) {
  constexpr size_t kAhead = 128;
  const auto* changes = reinterpret_cast<const Change<Lane>*>(cell.changes);
  const size_t count = cell.count;
  const auto place = [&](size_t i) { return target + changes[i].lane * sizeof(Lane); };
  for (size_t i = 0; i < std::min(kAhead, count); ++i) __builtin_prefetch(place(i), 0, 2);
  uint32_t surprises = 0;
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(place(i + kAhead), 0, 2);
    const Change<Lane> change = changes[i];
    uint8_t* const lane = place(i);
    surprises |= load<Lane>(lane) ^ change.before;
    store(lane, change.after);
  }
  return surprises == 0;
}

}  // namespace

StagedChanges::StagedChanges(const Replay& replay, uint64_t budget, const RunOptions& run)
    : layout_(replay.layout()) {
  const Layout& layout = *layout_;
  if (budget == 0) budget = default_budget(layout);
  const uint64_t block_bytes = std::min(8 * kMiB, layout.total_bytes() * kWorstFactor);
  std::vector<std::optional<size_t>> ancestors;
  for (size_t tensor = 0; tensor < layout.tensors().size(); ++tensor) {
    ancestors.push_back(replay.chain().ancestor(tensor));
  }
  std::vector<std::atomic<bool>> whole(ancestors.size());
  std::atomic<uint64_t> used = 0;
  std::vector<Replay::Cursor> cursors = replay.cursors(run);
  std::vector<Collected> collected(cursors.size());
  std::vector<Extents> before(cursors.size());
  std::vector<Extents> after(cursors.size());

  // To list a dense cell's changes costs several times more than to decode it again. So a tensor
  // with more than a few is left whole, and its dense cells are only proved.
  std::vector<std::atomic<uint64_t>> dense_bytes(ancestors.size());
  const auto stays_dense = [&](unsigned worker, const Range& cell) {
    constexpr uint64_t kListedShare = 32;
    if (!cursors[worker].is_dense(cell)) return false;
    const uint64_t listed = std::max(4 * kKiB, layout.bytes(cell.tensor) / kListedShare);
    if ((dense_bytes[cell.tensor] += cell.size()) > listed) whole[cell.tensor] = true;
    return whole[cell.tensor].load();
  };

  const auto stage_cell = [&](unsigned worker, const Range& cell) {
    Collected& own = collected[worker];
    if (!ancestors[cell.tensor] || stays_dense(worker, cell)) {
      const MutableByteView bytes = own.scratch.take(cell.size());
      cursors[worker].read(cell, bytes, &before[worker]);
      add_extent(after[worker], {cell, codec::crc64(bytes)});
      return;
    }
    const Replay::Delta delta = cursors[worker].delta(cell);
    add_extent(before[worker],
               {{*ancestors[cell.tensor], cell.begin, cell.end}, delta.changes.crcs.before});
    add_extent(after[worker], {cell, delta.changes.crcs.after});
    const size_t count = delta.changes.lanes.size();
    if (count == 0 || whole[cell.tensor]) return;
    const Dtype dtype = layout.tensors()[cell.tensor].dtype;
    with_lane_type(dtype, [&]<typename Lane>(Lane) {
      const size_t bytes = count * sizeof(Change<Lane>);
      if (element_bytes(dtype) != sizeof(Lane) || (used += bytes) > budget) {
        whole[cell.tensor] = true;
        return;
      }
      uint8_t* memory = own.allocate(bytes, block_bytes);
      record<Lane>(delta, memory);
      own.cells.push_back({cell, count, memory});
    });
  };
  for_each_window(whole_tensors(layout), kCellBytes, run, "apply", stage_cell);
  proof_ = {tensor_crcs(layout, joined(after)), joined(before)};

  for (size_t tensor = 0; tensor < ancestors.size(); ++tensor) {
    kinds_.push_back(whole[tensor] || !ancestors[tensor] ? Kind::kWhole : Kind::kUnchanged);
  }
  for (Collected& own : collected) {
    for (const Cell& cell : own.cells) {
      if (kinds_[cell.range.tensor] == Kind::kWhole) continue;
      kinds_[cell.range.tensor] = Kind::kSparse;
      cells_.push_back(cell);
    }
    std::move(own.blocks.begin(), own.blocks.end(), std::back_inserter(blocks_));
  }
  std::sort(cells_.begin(), cells_.end(), [](const Cell& left, const Cell& right) {
    return std::tie(left.range.tensor, left.range.begin) <
           std::tie(right.range.tensor, right.range.begin);
  });
}

bool StagedChanges::would_overflow(const Chain& chain, uint64_t budget) {
  constexpr uint64_t kRepeats = 2;  // Allows for weights that change in more than one patch.
  uint64_t changed = 0;
  for (const Link& link : chain.links()) changed += link.index->counts.changed;
  return chain.links().size() > 1 && changed / kRepeats * sizeof(Change<uint16_t>) >
                                         (budget == 0 ? default_budget(*chain.layout()) : budget);
}

std::span<const Cell> StagedChanges::cells(const Range& range) const {
  const auto first_from = [&](uint64_t offset) {
    return std::partition_point(cells_.begin(), cells_.end(), [&](const Cell& cell) {
      return std::tie(cell.range.tensor, cell.range.begin) < std::tie(range.tensor, offset);
    });
  };
  return {first_from(range.begin), first_from(range.end)};
}

bool StagedChanges::scatter(std::span<uint8_t* const> targets, unsigned threads) const {
  constexpr size_t kBatchCells = 64;
  std::atomic<bool> as_expected = true;
  const size_t batches = (cells_.size() + kBatchCells - 1) / kBatchCells;
  parallel_for(batches, thread_count(threads), [&](unsigned, size_t batch) {
    for (size_t i = batch * kBatchCells; i < std::min(cells_.size(), (batch + 1) * kBatchCells);
         ++i) {
      const Cell& cell = cells_[i];
      uint8_t* target = targets[cell.range.tensor];
      if (target == nullptr) continue;
      with_lane_type(layout_->tensors()[cell.range.tensor].dtype, [&]<typename Lane>(Lane) {
        if (!write_cell<Lane>(cell, target + cell.range.begin)) as_expected = false;
      });
    }
  });
  return as_expected;
}

}  // namespace pulse
