#include "patch/encoder.h"

#include <condition_variable>
#include <mutex>

#include "base/parallel.h"
#include "patch/gpu_encoding.h"
#include "patch/task_cost.h"

namespace pulse {
namespace {

// Makes parallel tasks take one step, such as emitting their results, in the order of their
// numbers.
class Turns {
 public:
  template <typename Action>
  void take(size_t turn, const Action& action) {
    std::unique_lock lock(mutex);
    moved_.wait(lock, [&] { return next_ == turn || broken_; });
    if (broken_) return;
    action();
    ++next_;
    moved_.notify_all();
  }

  void give_up() {
    const std::lock_guard lock(mutex);
    broken_ = true;
    moved_.notify_all();
  }

  std::mutex mutex;

 private:
  std::condition_variable moved_;
  size_t next_ = 0;
  bool broken_ = false;
};

}  // namespace

struct PatchEncoder::Coder {
  std::unique_ptr<codec::GroupEncoder> group;
  Scratch before;
  Scratch after;
  std::vector<Range> chunks;
  std::vector<EncodedGroup> finished;
  Totals totals;
  uint64_t read_bytes = 0;

  // Takes the first chunk, or as many as a GPU takes at once, and returns how many.
  size_t add_some(codec::Id codec, std::span<const SegmentChunk> waiting) {
    const auto& [segment, range] = waiting[0];
    if (segment->after_on_gpu) {
      return encode_on_gpu(
          waiting, codec, *group,
          [&](const SegmentChunk& chunk, const codec::ChunkScan& scan) { note(chunk, scan); });
    }
    const ByteView old =
        segment->before ? segment->before(range.begin, before.take(range.size())) : ByteView();
    note(waiting[0],
         group->add(segment->dtype, old, segment->after(range.begin, after.take(range.size())),
                    waiting[0].advance()));
    return 1;
  }

  void note(const SegmentChunk& chunk, const codec::ChunkScan& scan) {
    const Range& range = chunk.range;
    if (chunk.segment->has_base()) add_extent(totals.before, {range, scan.crcs.before});
    add_extent(totals.after, {range, scan.crcs.after});
    totals.changed += scan.changed;
    totals.non_finite += scan.non_finite;
    read_bytes += range.size();
    chunks.push_back(range);
    if (group->full()) close_group();
  }

  void close_group() {
    if (!chunks.empty()) finished.push_back({std::exchange(chunks, {}), group->finish()});
  }
};

TensorReader reader_of(const Weights& weights, size_t tensor) {
  return [&weights, tensor](uint64_t offset, MutableByteView scratch) {
    return weights.read(tensor, offset, scratch);
  };
}

TensorReader reader_of(ByteView bytes, uint64_t begin) {
  return [start = bytes.data(), begin](uint64_t offset, MutableByteView scratch) {
    return ByteView(start + (offset - begin), scratch.size());
  };
}

PatchEncoder::PatchEncoder(Codec codec, RunOptions run, uint64_t expected_bytes,
                           std::function<void(EncodedGroup)> emit)
    : codec_(codec_id(codec)),
      run_(std::move(run)),
      expected_bytes_(expected_bytes),
      emit_(std::move(emit)) {}

PatchEncoder::~PatchEncoder() = default;

void PatchEncoder::add(std::span<const Segment> segments) {
  std::vector<std::vector<SegmentChunk>> tasks(1);
  for (const Segment& segment : segments) {
    const Range& whole = segment.range;
    for (uint64_t at = whole.begin, end = 0; at < whole.end; at = end) {
      end = next_edge(at, kCellBytes, whole.end);
      tasks.back().push_back({&segment, {whole.tensor, at, end}});
      if (ends_task(open_cost_, end - at, segment.has_base())) tasks.emplace_back();
    }
  }

  Turns turns;
  std::unique_ptr<Coder> continued = std::move(open_);
  parallel_for(tasks.size(), thread_count(run_.threads), [&](unsigned, size_t task) {
    try {
      std::unique_ptr<Coder> coder = task == 0 ? std::move(continued) : nullptr;
      if (!coder) {
        const std::lock_guard lock(turns.mutex);
        coder = take_coder();
      }
      for (std::span<const SegmentChunk> waiting = tasks[task]; !waiting.empty();) {
        run_.cancel.check();
        waiting = waiting.subspan(coder->add_some(codec_, waiting));
      }
      const bool stays_open = task + 1 == tasks.size();
      if (!stays_open) coder->close_group();
      turns.take(task, [&] {
        emit_from(*coder);
        (stays_open ? open_ : spare_.emplace_back()) = std::move(coder);
      });
    } catch (...) {
      turns.give_up();
      throw;
    }
  });
}

PatchEncoder::Totals PatchEncoder::finish() {
  if (open_) {
    open_->close_group();
    emit_from(*open_);
  }
  open_.reset();
  spare_.clear();
  return std::move(totals_);
}

std::unique_ptr<PatchEncoder::Coder> PatchEncoder::take_coder() {
  if (spare_.empty()) return std::make_unique<Coder>(Coder{codec::GroupEncoder::make(codec_)});
  std::unique_ptr<Coder> coder = std::move(spare_.back());
  spare_.pop_back();
  return coder;
}

void PatchEncoder::emit_from(Coder& coder) {
  for (EncodedGroup& group : std::exchange(coder.finished, {})) emit_(std::move(group));
  const Totals totals = std::exchange(coder.totals, {});
  for (const Extent& extent : totals.before) add_extent(totals_.before, extent);
  for (const Extent& extent : totals.after) add_extent(totals_.after, extent);
  totals_.changed += totals.changed;
  totals_.non_finite += totals.non_finite;
  if (coder.read_bytes == 0) return;
  read_bytes_ += std::exchange(coder.read_bytes, 0);
  run_.observer.progress({"encode", read_bytes_, expected_bytes_});
}

GroupEntry group_entry(const Layout& layout, Codec codec, std::span<const Range> chunks,
                       uint64_t payload_bytes) {
  GroupEntry entry{codec_id(codec), payload_bytes};
  for (const Range& chunk : chunks) {
    const uint64_t begin = layout.start(chunk.tensor) + chunk.begin;
    // A reader cuts spans into chunks at the edges of cells, so two spans may join only at such an
    // edge.
    if (!entry.spans.empty() && entry.spans.back().end == begin && chunk.begin % kCellBytes == 0) {
      entry.spans.back().end += chunk.size();
    } else {
      entry.spans.push_back({begin, begin + chunk.size()});
    }
  }
  return entry;
}

ChangeCounts count_changes(const Layout& layout, uint64_t changed) {
  ChangeCounts counts{layout.tensors().size(), layout.total_bytes(), 0, changed};
  for (size_t tensor = 0; tensor < layout.tensors().size(); ++tensor) {
    counts.elements += layout.bytes(tensor) / element_bytes(layout.tensors()[tensor].dtype);
  }
  return counts;
}

PatchIndex index_between(const Layout* before, const Layout& after, Codec codec, uint64_t changed) {
  PatchIndex index{codec};
  if (before != nullptr) index.base = State{{}, before->files_digest()};
  index.target.files = after.files_digest();
  index.same_tensors = before != nullptr && before->tensors() == after.tensors();
  index.edits = diff_file_tables(before, after);
  index.counts = count_changes(after, changed);
  return index;
}

}  // namespace pulse
