#include "patch/windows.h"

#include <atomic>

#include "base/parallel.h"

namespace pulse {

std::vector<Range> whole_tensors(const Layout& layout) {
  std::vector<Range> ranges;
  ranges.reserve(layout.tensors().size());
  for (size_t tensor = 0; tensor < layout.tensors().size(); ++tensor) {
    ranges.push_back({tensor, 0, layout.bytes(tensor)});
  }
  return ranges;
}

void for_each_window(std::span<const Range> ranges, uint64_t step, const RunOptions& run,
                     std::string_view phase,
                     const std::function<void(unsigned, const Range&)>& visit) {
  constexpr uint64_t kBatchBytes = 8 * kMiB;
  struct Batch {
    size_t range;
    uint64_t offset;
    uint64_t bytes;
  };
  std::vector<Batch> batches;
  uint64_t total = 0;
  for (size_t i = 0; i < ranges.size(); ++i) {
    for (uint64_t at = ranges[i].begin, end = 0; at < ranges[i].end; at = end) {
      end = next_edge(at, step, ranges[i].end);
      if (batches.empty() || batches.back().bytes >= kBatchBytes) batches.push_back({i, at, 0});
      batches.back().bytes += end - at;
    }
    total += ranges[i].size();
  }

  std::atomic<uint64_t> done = 0;
  parallel_for(batches.size(), thread_count(run.threads), [&](unsigned worker, size_t number) {
    auto [i, at, left] = batches[number];
    while (left > 0) {
      while (at == ranges[i].end) at = ranges[++i].begin;
      run.cancel.check();
      const Range window{ranges[i].tensor, at, next_edge(at, step, ranges[i].end)};
      visit(worker, window);
      at = window.end;
      left -= window.size();
    }
    if (!phase.empty()) run.observer.progress({phase, done += batches[number].bytes, total});
  });
}

MutableByteView Scratch::take(size_t bytes) {
  constexpr size_t kCacheLine = 64;
  if (bytes > aligned_.size()) {
    memory_ = std::make_unique_for_overwrite<uint8_t[]>(bytes + kCacheLine);
    aligned_ = {memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kCacheLine, bytes};
  }
  return aligned_.first(bytes);
}

}  // namespace pulse
