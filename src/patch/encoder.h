#pragma once

#include "patch/index.h"

namespace pulse {

// This folder makes and applies patches, with no knowledge of streams.
//
// Making one: PatchEncoder cuts tensors into chunks and has src/codec compress them in groups. A
// PatchIndex lists the groups, and patch_file.h joins both into a file.
//
// Applying some: a Chain is patches that follow one another, and a Replay decodes the weights at
// its end. StagedChanges lists what changes, and ModelWriter writes that into a model. digest.h
// computes the digests that verify the result.
//
// in_memory.cpp and in_files.cpp have the public calls.

// `scratch.size()` bytes of a tensor from `offset`, as Weights::read gives them.
using TensorReader = std::function<ByteView(uint64_t offset, MutableByteView scratch)>;

TensorReader reader_of(const Weights& weights, size_t tensor);
// Reads from `bytes`, which are the tensor's bytes from offset `begin` on.
TensorReader reader_of(ByteView bytes, uint64_t begin);

// A range of one tensor to encode, with its new bytes and any old ones.
struct Segment {
  Range range;  // The tensor's number is the caller's own, and comes back in the results.
  Dtype dtype = Dtype::kU8;
  TensorReader after;
  TensorReader before;  // Empty if there is no base.
  // If set, the memory that `before` reads. The encoder writes the new bytes into it, which is how
  // a mirror advances.
  uint8_t* advance = nullptr;
  // If `after_on_gpu` is set, that GPU does the comparison. Each of these three replaces the field
  // above with the like name, and points to the range's first byte on that GPU, with no strides.
  GpuPointer after_on_gpu;
  GpuPointer before_on_gpu;
  GpuPointer advance_on_gpu;
  bool before_is_pinned = false;

  [[nodiscard]] bool has_base() const { return before || before_on_gpu; }
};

// The part of a segment that lies in one cell.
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

// Encodes segments into groups, in parallel. The groups depend on neither the number of threads nor
// how the segments are split among calls. It cannot be used after a throw.
class PatchEncoder {
 public:
  struct Totals {
    Extents before;
    Extents after;
    uint64_t changed = 0;
    codec::NonFiniteChange non_finite;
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
