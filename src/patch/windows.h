#pragma once

#include <map>

#include "codec/codec.h"
#include "cuda/queue.h"
#include "pulse/patch.h"
#include "tensor/layout.h"

// Cutting weights into pieces that fit in cache, and sharing them among threads.
namespace pulse {

// A cell is one step of the grid on which each tensor is cut into chunks.
constexpr uint64_t kCellBytes = codec::kChunkBytes;
constexpr uint64_t kWindowBytes = 4 * kCellBytes;
// What a thread takes at a time: as much as one queue of a GPU holds.
constexpr uint64_t kBatchBytes = cuda::Queue::kWindowBytes;

// The bytes [begin, end) of a tensor.
struct Range {
  size_t tensor = 0;
  uint64_t begin = 0;
  uint64_t end = 0;

  [[nodiscard]] uint64_t size() const { return end - begin; }
};

// The first multiple of `step` above `offset`, or `end` if that comes first.
inline uint64_t next_edge(uint64_t offset, uint64_t step, uint64_t end) {
  return std::min(end, (offset / step + 1) * step);
}

std::vector<Range> whole_tensors(const Layout& layout);

// Cuts the ranges at multiples of `step`, and visits the pieces roughly in order. `worker` is below
// thread_count(run.threads). Reports progress under `phase`, unless that is empty.
void for_each_window(std::span<const Range> ranges, uint64_t step, const RunOptions& run,
                     std::string_view phase,
                     const std::function<void(unsigned worker, const Range& window)>& visit);

// The same, a batch of pieces at a time. `step` is at most `batch_bytes`.
void for_each_batch(std::span<const Range> ranges, uint64_t step, uint64_t batch_bytes,
                    const RunOptions& run, std::string_view phase,
                    const std::function<void(unsigned worker, std::span<const Range>)>& visit);

// The ranges that are not empty, sorted by what `key_of` says of their tensors.
template <typename KeyOf>
auto sorted_by(std::span<const Range> ranges, const KeyOf& key_of) {
  std::map<decltype(key_of(size_t{})), std::vector<Range>> sorted;
  for (const Range& range : ranges) {
    if (range.size() != 0) sorted[key_of(range.tensor)].push_back(range);
  }
  return sorted;
}

// Grows as needed, and is not zeroed.
class Scratch {
 public:
  MutableByteView take(size_t bytes);

 private:
  std::unique_ptr<uint8_t[]> memory_;
  MutableByteView aligned_;
};

}  // namespace pulse
