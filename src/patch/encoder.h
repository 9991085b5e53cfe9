#pragma once

#include "patch/index.h"

namespace pulse {

// `scratch.size()` bytes of a tensor from `offset`, as Weights::read gives them.
using TensorReader = std::function<ByteView(uint64_t offset, MutableByteView scratch)>;

TensorReader reader_of(const Weights& weights, size_t tensor);
// `bytes` are the tensor's from `begin`.
TensorReader reader_of(ByteView bytes, uint64_t begin);

struct Segment {
  Range range;  // The tensor's number is the caller's own, and comes back in the results.
  Dtype dtype = Dtype::kU8;
  TensorReader after;
  TensorReader before;         // Empty if there is no base.
  uint8_t* advance = nullptr;  // If given, where the range's new bytes end up: `before`'s memory.
  // With `after_on_gpu` the work is done on that GPU, where the other two are if they are set. All
  // point to the range's first byte and have no strides, and each stands in for its reader.
  GpuPointer after_on_gpu;
  GpuPointer before_on_gpu;
  GpuPointer advance_on_gpu;
  bool before_is_pinned = false;

  [[nodiscard]] bool has_base() const { return before || before_on_gpu; }
};

// Up to a cell of a segment.
struct SegmentChunk {
  const Segment* segment;
  Range range;

  [[nodiscard]] uint64_t offset() const { return range.begin - segment->range.begin; }
  [[nodiscard]] uint8_t* advance() const {
    return segment->advance == nullptr ? nullptr : segment->advance + offset();
  }
};

struct EncodedGroup {
  std::vector<Range> chunks;
  Bytes payload;
};

// Turns segments into groups, over threads. The groups depend on neither the number of threads nor
// how the segments are batched. After a throw it is of no more use.
class PatchEncoder {
 public:
  struct Totals {
    Extents before;
    Extents after;
    uint64_t changed = 0;
  };

  // `emit` gets the groups in order, one at a time. `expected_bytes` is for progress reports.
  PatchEncoder(Codec codec, RunOptions run, uint64_t expected_bytes,
               std::function<void(EncodedGroup)> emit);
  ~PatchEncoder();

  // Reads the segments now.
  void add(std::span<const Segment> segments);
  Totals finish();

 private:
  struct Coder;

  std::unique_ptr<Coder> take_coder();
  void emit_from(Coder& coder);

  codec::Id codec_;
  RunOptions run_;
  uint64_t expected_bytes_;
  std::function<void(EncodedGroup)> emit_;
  std::vector<std::unique_ptr<Coder>> spare_;
  std::unique_ptr<Coder> open_;  // Holds the chunks of a task that the next segments continue.
  uint64_t open_cost_ = 0;
  uint64_t read_bytes_ = 0;
  Totals totals_;
};

// The index's entry for a group whose chunks' tensors are numbered as in `layout`.
GroupEntry group_entry(const Layout& layout, Codec codec, std::span<const Range> chunks,
                       uint64_t payload_bytes);

ChangeCounts count_changes(const Layout& layout, uint64_t changed);

// The fields of an index that follow from the two layouts. `before` may be null.
PatchIndex index_between(const Layout* before, const Layout& after, Codec codec, uint64_t changed);

}  // namespace pulse
