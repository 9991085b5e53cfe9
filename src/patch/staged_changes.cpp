#include "patch/staged_changes.h"

#include <atomic>

#include "base/parallel.h"
#include "codec/crc64.h"
#include "cuda/checksums.h"
#include "patch/gpu_replay.h"

namespace pulse {

class StagedChanges::Builder {
 public:
  Builder(const Replay& replay, uint64_t budget, const RunOptions& run)
      : replay_(replay),
        layout_(*replay.layout()),
        budget_(budget == 0 ? UINT64_MAX : budget),
        run_(run),
        tensors_(layout_.tensors().size()) {
    for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].ancestor = replay.chain().ancestor(i);
    for (Replay::Cursor& cursor : replay.cursors(run)) workers_.push_back({std::move(cursor)});
  }

  void build(StagedChanges& staged) {
    if (staged.has_base()) {
      stage_all(staged.arenas_);
    } else {
      for_each_window(
          whole_tensors(layout_), kCellBytes, run_, "apply",
          [&](unsigned worker, const Range& cell) { stage_blind(workers_[worker], cell); });
    }
    for (const Progress& tensor : tensors_) {
      staged.kinds_.push_back(tensor.whole || !tensor.ancestor ? Kind::kWhole : Kind::kNone);
    }
    std::vector<Extents> before;
    std::vector<Extents> after;
    for (Worker& worker : workers_) {
      for (const Cell& cell : worker.cells) {
        if (staged.kinds_[cell.range.tensor] == Kind::kWhole) continue;
        staged.kinds_[cell.range.tensor] = Kind::kSparse;
        staged.cells_.push_back(cell);
      }
      std::ranges::move(worker.blocks, std::back_inserter(staged.blocks_));
      before.push_back(std::move(worker.before));
      after.push_back(std::move(worker.after));
    }
    std::ranges::sort(staged.cells_, {}, [](const Cell& cell) {
      return std::pair(cell.range.tensor, cell.range.begin);
    });
    if (staged.has_base()) staged.proof_ = {tensor_crcs(layout_, joined(after)), joined(before)};
  }

 private:
  struct Progress {
    std::optional<size_t> ancestor;
    std::atomic<bool> whole = false;
    std::atomic<uint64_t> list_bytes = 0;
    std::atomic<uint64_t> dense_bytes = 0;
  };

  struct Worker {
    Replay::Cursor cursor;
    Scratch old_bytes;
    Scratch new_bytes;
    Extents before;
    Extents after;
    std::vector<Cell> cells;
    std::vector<Pages> blocks;
    MutableByteView room;
  };

  [[nodiscard]] Dtype dtype_of(const Range& cell) const {
    return layout_.tensors()[cell.tensor].dtype;
  }

  void stage_all(std::deque<cuda::Arena>& arenas) {
    const auto place_of = [&](size_t tensor) {
      const GpuPointer old = ancestor_on_gpu(replay_, tensor);
      return std::pair(old.gpu, old.strides != nullptr);
    };
    for (const auto& [place, ranges] : sorted_by(whole_tensors(layout_), place_of)) {
      cuda::Gpu* const gpu = place.first;
      cuda::Arena* const arena = gpu != nullptr ? &arenas.emplace_back(*gpu) : nullptr;
      // Old weights with strides are gathered into the window's second half.
      const uint64_t batch_bytes = place.second ? kBatchBytes / 2 : kBatchBytes;
      for_each_batch(ranges, kCellBytes, batch_bytes, run_, "apply",
                     [&](unsigned worker, std::span<const Range> cells) {
                       if (gpu == nullptr) return stage_on_host(workers_[worker], cells);
                       gpu->with_queue([&](cuda::Queue& queue) {
                         stage_on_gpu(workers_[worker], cells, queue, *arena);
                       });
                     });
    }
  }

  // To list a dense cell's changes costs several times more than to decode it again. So a tensor
  // with more than a few is left whole, and its dense cells are only proved.
  bool stays_dense(Worker& worker, const Range& cell) {
    constexpr uint64_t kListedShare = 32;
    if (!worker.cursor.is_dense(cell)) return false;
    Progress& tensor = tensors_[cell.tensor];
    const uint64_t listed = std::max(4 * kKiB, layout_.bytes(cell.tensor) / kListedShare);
    if ((tensor.dense_bytes += cell.size()) > listed) tensor.whole = true;
    return tensor.whole;
  }

  bool claim_room(const Range& cell, size_t count) {
    constexpr uint64_t kNeverTooMuch = 32 * kKiB;
    const uint64_t bytes = ChangeArray::bytes_for(dtype_of(cell), count);
    return (tensors_[cell.tensor].list_bytes += bytes) <=
               std::max(kNeverTooMuch, layout_.bytes(cell.tensor)) &&
           (used_ += bytes) <= budget_;
  }

  // If not, the tensor is whole.
  bool may_list(const Range& cell, size_t count) {
    const Dtype dtype = dtype_of(cell);
    Progress& tensor = tensors_[cell.tensor];
    if (tensor.whole || element_bytes(dtype) > lane_format(dtype).bytes ||
        !claim_room(cell, count)) {
      tensor.whole = true;
    }
    return !tensor.whole;
  }

  void keep_list(Worker& worker, const Range& cell, const codec::Changes& changes,
                 ByteView before) {
    const size_t count = changes.lanes.size();
    const size_t bytes = ChangeArray::bytes_for(dtype_of(cell), count);
    if (bytes > worker.room.size()) {
      const uint64_t most = ChangeArray::bytes_for(Dtype::kU8, layout_.total_bytes());
      worker.room = worker.blocks.emplace_back(Pages::anonymous(std::min(8 * kMiB, most))).bytes();
    }
    uint8_t* const memory = std::exchange(worker.room, worker.room.subspan(bytes)).data();
    ChangeArray(dtype_of(cell), memory, count).fill(changes.lanes, changes.values, before.data());
    worker.cells.push_back({cell, static_cast<uint32_t>(count), memory});
  }

  void stage_on_host(Worker& worker, std::span<const Range> cells) {
    ByteView old;
    for (size_t i = 0; i < cells.size(); ++i) {
      run_.cancel.check();
      const Range& cell = cells[i];
      const std::optional<size_t> ancestor = tensors_[cell.tensor].ancestor;
      if (ancestor && old.empty()) old = read_base(worker, *ancestor, cells.subspan(i));
      const ByteView before = ancestor ? old.first(cell.size()) : ByteView();
      old = old.subspan(before.size());

      if (!ancestor || stays_dense(worker, cell)) {
        const MutableByteView bytes = worker.new_bytes.take(cell.size());
        worker.cursor.read(cell, bytes, &worker.before);
        add_extent(worker.after, {cell, codec::crc64(bytes)});
        continue;
      }
      const codec::Changes changes = worker.cursor.delta(cell, before);
      add_extent(worker.before, {{*ancestor, cell.begin, cell.end}, changes.crcs.before});
      add_extent(worker.after, {cell, changes.crcs.after});
      if (!changes.lanes.empty() && may_list(cell, changes.lanes.size())) {
        keep_list(worker, cell, changes, before);
      }
    }
  }

  // The first cell's old bytes. Each read through an owner has a price, so one of those also takes
  // the tensor's next cells.
  ByteView read_base(Worker& worker, size_t ancestor, std::span<const Range> cells) const {
    const TensorMemory* memory = replay_.base()->memory(ancestor);
    uint64_t end = cells[0].end;
    for (const Range& cell : cells) {
      if (memory == nullptr || !memory->access || cell.tensor != cells[0].tensor) break;
      end = cell.end;
    }
    return replay_.base()->read(ancestor, cells[0].begin,
                                worker.old_bytes.take(end - cells[0].begin));
  }

  // The changes are found by comparing the decoded cells with the old ones, whatever the patches.
  void stage_on_gpu(Worker& worker, std::span<const Range> cells, cuda::Queue& queue,
                    cuda::Arena& arena) {
    const std::vector<cuda::Run> decoded = replay_on_gpu(queue, replay_, worker.cursor, cells);
    const std::vector<uint64_t> crcs = cuda::crcs(queue, decoded);
    std::vector<Range> compared;
    std::vector<cuda::ChunkPair> pairs;
    std::vector<cuda::Copy> gathers;
    for (size_t i = 0; i < cells.size(); ++i) {
      const Range& cell = cells[i];
      add_extent(worker.after, {cell, crcs[i]});
      if (tensors_[cell.tensor].whole || stays_dense(worker, cell)) continue;
      GpuPointer old = ancestor_on_gpu(replay_, cell.tensor) + cell.begin;
      if (old.strides != nullptr) {
        gathers.push_back({old, decoded[i].start + kBatchBytes / 2, cell.size()});
        old = gathers.back().to;
      }
      compared.push_back(cell);
      pairs.push_back(
          {{dtype_of(cell), static_cast<uint32_t>(cell.size())}, false, old, decoded[i].start});
    }
    cuda::copy(queue, gathers);
    cuda::scan(
        queue, pairs,
        [&](const cuda::ScannedChunk& chunk) {
          return may_list(compared[chunk.number], chunk.differences.lanes);
        },
        [&](std::span<const cuda::ScannedChunk> scanned, uint64_t) {
          std::vector<cuda::Copy> copies;
          for (const cuda::ScannedChunk& chunk : scanned) {
            if (!chunk.listed || chunk.differences.lanes == 0) continue;
            keep_on_gpu(worker, compared[chunk.number], chunk, queue.lists().device, arena, copies);
          }
          cuda::copy(queue, copies);
        });
  }

  // Plans the copies that join the sections' lists.
  void keep_on_gpu(Worker& worker, const Range& cell, const cuda::ScannedChunk& chunk,
                   GpuPointer lists, cuda::Arena& arena, std::vector<cuda::Copy>& copies) {
    const uint32_t count = chunk.differences.lanes;
    GpuPointer next = arena.allocate(ChangeArray::bytes_for(dtype_of(cell), count));
    if (!next) {
      tensors_[cell.tensor].whole = true;
      return;
    }
    worker.cells.push_back({cell, count, nullptr, next});
    for (const cuda::SectionResult& section : chunk.sections) {
      copies.push_back(
          {lists + section.list, next, ChangeArray::bytes_for(dtype_of(cell), section.changes)});
      next = next + copies.back().bytes;
    }
  }

  // New tensors are decoded too, so that writing cannot fail on a bad patch.
  void stage_blind(Worker& worker, const Range& cell) {
    const codec::Changes changes = worker.cursor.blind_delta(cell);
    if (changes.lanes.empty() || !tensors_[cell.tensor].ancestor) return;
    if (claim_room(cell, changes.lanes.size())) return keep_list(worker, cell, changes, {});
    worker.cells.push_back({cell, static_cast<uint32_t>(changes.lanes.size())});
  }

  const Replay& replay_;
  const Layout& layout_;
  const uint64_t budget_;
  const RunOptions& run_;
  std::vector<Progress> tensors_;
  std::vector<Worker> workers_;
  std::atomic<uint64_t> used_ = 0;
};

StagedChanges::StagedChanges(const Replay& replay, uint64_t budget, const RunOptions& run)
    : layout_(replay.layout()),
      baseless_(replay.chain().start() && replay.base() == nullptr ? &replay : nullptr) {
  Builder(replay, budget, run).build(*this);
}

bool StagedChanges::would_overflow(const Chain& chain, uint64_t budget) {
  constexpr uint64_t kRepeats = 2;  // Allows for weights that change in more than one patch.
  uint64_t changed = 0;
  for (const Link& link : chain.links()) changed += link.index->counts.changed;
  return chain.links().size() > 1 && ChangeArray::bytes_for(Dtype::kBF16, changed / kRepeats) >
                                         (budget == 0 ? chain.layout()->total_bytes() : budget);
}

std::span<const StagedChanges::Cell> StagedChanges::cells(const Range& range) const {
  const auto first_from = [&](uint64_t offset) {
    return std::partition_point(cells_.begin(), cells_.end(), [&](const Cell& cell) {
      return std::tie(cell.range.tensor, cell.range.begin) < std::tie(range.tensor, offset);
    });
  };
  return {first_from(range.begin), first_from(range.end)};
}

SparseChanges StagedChanges::changes(const Range& range) const {
  size_t count = 0;
  for (const Cell& cell : cells(range)) count += cell.count;
  SparseChanges found;
  found.indices.reserve(count);
  found.values.reserve(count * lane_format(layout_->tensors()[range.tensor].dtype).bytes);
  if (has_base()) found.previous.reserve(found.values.capacity());
  Reader reader(*this);
  for (const Cell& cell : cells(range))
    reader.list(cell).append_to(found, cell.range.begin, has_base());
  return found;
}

ChangeArray StagedChanges::Reader::list(const Cell& cell) {
  const Dtype dtype = staged_.layout_->tensors()[cell.range.tensor].dtype;
  if (cell.host != nullptr) return {dtype, cell.host, cell.count};
  const MutableByteView room = scratch_.take(ChangeArray::bytes_for(dtype, cell.count));
  const ChangeArray list(dtype, room.data(), cell.count);
  if (cell.gpu) {
    cell.gpu.gpu->read(cell.gpu, room);
    if (!list.lies_within(cell.range.size())) cuda::fail_inconsistent();
  } else {
    if (!cursor_) cursor_.emplace(*staged_.baseless_);
    const codec::Changes changes = cursor_->blind_delta(cell.range);
    list.fill(changes.lanes, changes.values, nullptr);
  }
  return list;
}

}  // namespace pulse
