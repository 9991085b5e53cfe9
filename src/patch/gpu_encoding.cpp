#include "patch/gpu_encoding.h"

#include "codec/kernels.h"
#include "codec/rewrite.h"
#include "cuda/checksums.h"
#include "cuda/chunks.h"
#include "cuda/gpu.h"

namespace pulse {
namespace {

using cuda::kLaneNumberBits;
using cuda::kLaneNumberMask;

// What the GPU found in one chunk, with its sections' lists joined.
class GpuComparison final : public codec::Comparison {
 public:
  GpuComparison(codec::ChunkShape shape, const cuda::ScannedChunk& scanned, const uint8_t* lists,
                uint64_t crc, std::function<ByteView()> fetch)
      : format_(lane_format(shape.dtype)),
        lanes_(shape.bytes / format_.bytes),
        scanned_(scanned),
        lists_(lists),
        crc_(crc),
        fetch_(std::move(fetch)) {}

  uint64_t list_ascending(codec::ChangeList& out) override {
    size_t count = 0;
    for (const cuda::SectionResult& section : scanned_.sections) {
      for_each_change(section, [&](const auto& change) {
        out.lanes[count] = change.lane & kLaneNumberMask;
        out.values[count] = change.after;
        out.flips[count++] = change.before ^ change.after;
      });
    }
    out.count = count;
    return crc_;
  }

  ByClass list_by_class(codec::ClassLists& out) override {
    const uint32_t exponent_offset = scanned_.sections[0].exponent_offset;
    if (exponent_offset > codec::exponent_count(format_) - codec::kClasses)
      cuda::fail_inconsistent();
    out.clear();
    out.members = {};
    out.reserve_more(scanned_.differences.lanes);
    const LaneFormat format = format_;
    for (const cuda::SectionResult& section : scanned_.sections) {
      for_each_change(section, [&](const auto& change) {
        const uint8_t c =
            codec::class_of_exponent(exponent_offset, codec::exponent_of(format, change.before));
        *out.ends[c]++ = {out.members[c] + (change.lane >> kLaneNumberBits),
                          change.lane & kLaneNumberMask, change.before, change.after};
      });
      for (size_t c = 0; c < codec::kClasses; ++c) out.members[c] += section.members[c];
    }
    return {crc_, exponent_offset};
  }

  ByteView after() override { return fetch_(); }

 private:
  template <typename Visit>
  void for_each_change(const cuda::SectionResult& section, const Visit& visit) const {
    if (section.changes == 0) return;
    codec::with_lane_type(format_.bytes, [&, lanes = lanes_]<typename Lane>(Lane) {
      const auto* first = reinterpret_cast<const cuda::Change<Lane>*>(lists_ + section.list);
      for (const cuda::Change<Lane> change : std::span(first, section.changes)) {
        // The host writes this lane of the mirror, so a number from the GPU must be in range.
        if ((change.lane & kLaneNumberMask) >= lanes) cuda::fail_inconsistent();
        visit(change);
      }
    });
  }

  LaneFormat format_;
  uint32_t lanes_;
  const cuda::ScannedChunk& scanned_;
  const uint8_t* lists_;
  uint64_t crc_;
  std::function<ByteView()> fetch_;
};

// Chunks go together if they are on one GPU, and all or none have a base.
std::span<const SegmentChunk> first_batch(std::span<const SegmentChunk> chunks) {
  const Segment& first = *chunks[0].segment;
  uint64_t bytes = 0;
  uint64_t uploaded = 0;
  size_t count = 0;
  for (const auto& [segment, range] : chunks) {
    bytes += range.size();
    if (segment->has_base() && !segment->before_on_gpu) uploaded += cuda::room_for(range.size());
    if (segment->after_on_gpu.gpu != first.after_on_gpu.gpu ||
        segment->has_base() != first.has_base() || bytes > cuda::kMaxBatchBytes ||
        uploaded > cuda::Queue::kWorkAreaBytes || count == cuda::Queue::kMaxItems) {
      break;
    }
    ++count;
  }
  return chunks.first(count);
}

class BatchEncoder {
 public:
  using Added = std::function<void(const SegmentChunk&, const codec::ChunkScan&)>;

  BatchEncoder(cuda::Queue& queue, std::span<const SegmentChunk> chunks, codec::Id codec,
               codec::GroupEncoder& group, const Added& added)
      : queue_(queue), chunks_(chunks), group_(group), added_(added) {
    for (const SegmentChunk& chunk : chunks) {
      const Segment& segment = *chunk.segment;
      pairs_.push_back({{segment.dtype, static_cast<uint32_t>(chunk.range.size())},
                        codec::lists_by_class(codec, segment.dtype),
                        segment.before_on_gpu + chunk.offset(),
                        segment.after_on_gpu + chunk.offset()});
      new_bytes_.push_back({pairs_.back().after, chunk.range.size()});
    }
  }

  void encode() {
    // The CRCs come from the model's own memory and from another kernel than the scan. A fault in
    // the scan then gives a wrong digest, never wrong weights.
    crcs_ = cuda::crcs(queue_, new_bytes_);
    if (!chunks_[0].segment->has_base()) return add_all_whole();
    upload_bases();
    cuda::scan(
        queue_, pairs_, [&](const cuda::ScannedChunk& chunk) { return !rewritten(chunk); },
        [&](std::span<const cuda::ScannedChunk> some, uint64_t bytes) {
          add_scanned(some, bytes);
        });
  }

 private:
  [[nodiscard]] std::optional<uint32_t> rewritten(const cuda::ScannedChunk& chunk) const {
    return codec::rewritten_elements(pairs_[chunk.number].shape, chunk.differences);
  }

  // A segment's chunks go in one transfer.
  void upload_bases() {
    cuda::Uploads uploads(queue_, queue_.work_area());
    for (size_t first = 0, end = 0; first < chunks_.size(); first = end) {
      const Segment& segment = *chunks_[first].segment;
      while (end < chunks_.size() && chunks_[end].segment == &segment) ++end;
      if (segment.before_on_gpu) continue;
      const uint64_t begin = chunks_[first].range.begin;
      const GpuPointer place =
          uploads.add(segment.before(begin, uploads.next(chunks_[end - 1].range.end - begin)),
                      segment.before_is_pinned);
      for (size_t i = first; i < end; ++i)
        pairs_[i].before = place + (chunks_[i].range.begin - begin);
    }
    uploads.send();
  }

  void add_all_whole() {
    std::vector<cuda::Copy> copies;
    for (size_t i = 0; i < chunks_.size(); ++i) plan_copy(i, copies);
    cuda::copy(queue_, copies);
    cuda::Downloads downloads(queue_, new_bytes_);
    for (size_t i = 0; i < chunks_.size(); ++i) added_(chunks_[i], add_whole(i, downloads.get(i)));
  }

  codec::ChunkScan add_whole(size_t number, ByteView bytes) {
    const codec::ChunkScan scan =
        group_.add(pairs_[number].shape.dtype, {}, bytes, chunks_[number].advance());
    if (scan.crcs.after != crcs_[number]) cuda::fail_inconsistent();
    return scan;
  }

  void add_scanned(std::span<const cuda::ScannedChunk> scanned, uint64_t list_bytes) {
    queue_.download(queue_.lists(), list_bytes);
    std::vector<cuda::Run> replaced;
    std::vector<bool> needs_bytes(chunks_.size());
    for (const cuda::ScannedChunk& chunk : scanned) {
      const cuda::ChunkPair& pair = pairs_[chunk.number];
      if (!chunk.listed) replaced.push_back({pair.before, pair.shape.bytes});
      // The encoder may want all new bytes of a small chunk with many changes. They come with the
      // batch, which is cheaper than a transfer of their own.
      const uint32_t lanes = pair.shape.bytes / lane_format(pair.shape.dtype).bytes;
      needs_bytes[chunk.number] =
          !chunk.listed || (pair.shape.bytes < 64 * kKiB && chunk.differences.lanes * 16 >= lanes);
    }
    const std::vector<uint64_t> old_crcs = cuda::crcs(queue_, replaced);
    queue_.wait();
    advance_on_gpu(scanned);

    cuda::Downloads downloads(queue_, new_bytes_, std::move(needs_bytes));
    auto old_crc = old_crcs.begin();
    for (const cuda::ScannedChunk& chunk : scanned) {
      const size_t i = chunk.number;
      if (chunk.listed) {
        GpuComparison comparison(pairs_[i].shape, chunk, queue_.lists().host.data(), crcs_[i],
                                 [&] { return downloads.get(i); });
        added_(chunks_[i], group_.add(pairs_[i].shape, comparison, chunks_[i].advance()));
      } else {
        codec::ChunkScan scan = add_whole(i, downloads.get(i));
        scan.crcs.before = *old_crc++;
        scan.changed = rewritten(chunk).value_or(0);
        scan.non_finite.old_unseen = true;
        added_(chunks_[i], scan);
      }
    }
  }

  void plan_copy(size_t number, std::vector<cuda::Copy>& copies) const {
    const SegmentChunk& chunk = chunks_[number];
    if (!chunk.segment->advance_on_gpu) return;
    copies.push_back(
        {pairs_[number].after, chunk.segment->advance_on_gpu + chunk.offset(), chunk.range.size()});
  }

  // Updates a mirror that is on the GPU. The GPU does that while the host encodes.
  void advance_on_gpu(std::span<const cuda::ScannedChunk> scanned) {
    std::vector<cuda::Copy> copies;
    std::vector<cuda::Scatter> lists;
    for (const cuda::ScannedChunk& found : scanned) {
      const SegmentChunk& chunk = chunks_[found.number];
      if (!found.listed) plan_copy(found.number, copies);
      if (!found.listed || !chunk.segment->advance_on_gpu) continue;
      for (const cuda::SectionResult& section : found.sections) {
        if (section.changes == 0) continue;
        lists.push_back({chunk.segment->advance_on_gpu + chunk.offset(),
                         queue_.lists().device + section.list, section.changes,
                         lane_format(chunk.segment->dtype).bytes});
      }
    }
    cuda::copy(queue_, copies);
    cuda::scatter(queue_, lists);
  }

  cuda::Queue& queue_;
  std::span<const SegmentChunk> chunks_;
  codec::GroupEncoder& group_;
  const Added& added_;
  std::vector<cuda::ChunkPair> pairs_;
  std::vector<cuda::Run> new_bytes_;
  std::vector<uint64_t> crcs_;
};

}  // namespace

size_t encode_on_gpu(std::span<const SegmentChunk> chunks, codec::Id codec,
                     codec::GroupEncoder& group, const BatchEncoder::Added& added) {
  const std::span<const SegmentChunk> batch = first_batch(chunks);
  batch[0].segment->after_on_gpu.gpu->with_queue(
      [&](cuda::Queue& queue) { BatchEncoder(queue, batch, codec, group, added).encode(); });
  return batch.size();
}

}  // namespace pulse
