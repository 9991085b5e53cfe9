#include "trial.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "reports.h"

namespace pulse::cli {
namespace {

// Long enough that the C library takes its path for large buffers.
constexpr size_t kBlockBytes = size_t{64} << 20;

unsigned usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return 1;
  return static_cast<unsigned>(std::clamp(CPU_COUNT(&cores), 1, 16));
}

template <typename View, typename Tensors>
std::vector<View> views_of(Tensors& tensors) {
  std::vector<View> views;
  views.reserve(tensors.size());
  for (auto& tensor : tensors) views.push_back({tensor.info, tensor.data});
  return views;
}

// Calls `work(into, from, size)` on matching blocks of two sets of tensors, over `threads` threads.
template <typename Work>
void for_each_block(std::vector<Tensor>& into, const std::vector<Tensor>& from, unsigned threads,
                    const Work& work) {
  std::vector<std::pair<size_t, size_t>> blocks;
  for (size_t tensor = 0; tensor < from.size(); ++tensor) {
    for (size_t at = 0; at < from[tensor].data.size(); at += kBlockBytes)
      blocks.emplace_back(tensor, at);
  }
  std::atomic<size_t> next{0};
  const auto drain = [&] {
    for (size_t block = next++; block < blocks.size(); block = next++) {
      const auto [tensor, at] = blocks[block];
      const Bytes& source = from[tensor].data;
      work(&into[tensor].data[at], &source[at], std::min(kBlockBytes, source.size() - at));
    }
  };
  std::vector<std::jthread> helpers;
  for (unsigned helper = 1; helper < threads; ++helper) helpers.emplace_back(drain);
  drain();
}

void copy(std::vector<Tensor>& into, const std::vector<Tensor>& from, unsigned threads) {
  for_each_block(into, from, threads, [](uint8_t* left, const uint8_t* right, size_t size) {
    std::memcpy(left, right, size);
  });
}

void expect_equal(std::vector<Tensor>& held, const std::vector<Tensor>& wanted, unsigned threads) {
  std::atomic<bool> equal{true};
  for_each_block(held, wanted, threads,
                 [&](const uint8_t* left, const uint8_t* right, size_t size) {
                   if (std::memcmp(left, right, size) != 0) equal = false;
                 });
  if (!equal) throw Error(Code::kCorrupt, "the weights in memory are not what they should be");
}

template <typename Work>
void time_best(Seconds& best, const Work& work) {
  const Stopwatch watch;
  work();
  best = std::min(best, watch.elapsed());
}

void expect_same_tensors(const std::vector<Tensor>& before, const std::vector<Tensor>& after) {
  const auto [left, right] =
      std::mismatch(before.begin(), before.end(), after.begin(), after.end(),
                    [](const Tensor& one, const Tensor& other) { return one.info == other.info; });
  if (left == before.end() && right == after.end()) return;
  const bool left_first =
      right == after.end() || (left != before.end() && left->info.name < right->info.name);
  throw Error(
      Code::kUnsupported,
      fmt::format(
          "bench patches in place, so names, shapes and dtypes must match, and '{}' does not",
          (left_first ? left : right)->info.name));
}

}  // namespace

Trial run_trial(const std::vector<Tensor>& before, const std::vector<Tensor>& after,
                const std::vector<Codec>& codecs, unsigned rounds, const RunOptions& run) {
  expect_same_tensors(before, after);
  Trial trial{.threads = run.threads > 0 ? run.threads : usable_cores()};
  for (const Codec codec : codecs) trial.codecs.push_back({.codec = codec});
  const RunOptions silent{.threads = trial.threads, .cancel = run.cancel};

  std::vector<Tensor> live = before;
  const auto live_views = views_of<MutableTensorView>(live);
  const auto before_views = views_of<TensorView>(before);
  const auto after_views = views_of<TensorView>(after);
  uint64_t passes = 0;
  for (unsigned round = 0; round < rounds; ++round) {
    for (CodecTrial& entry : trial.codecs) {
      time_best(trial.memcmp, [&] { expect_equal(live, before, trial.threads); });
      Bytes patch;
      time_best(entry.diff,
                [&] { patch = diff(before_views, after_views, {entry.codec}, silent); });
      std::optional<StagedPatch> staged;
      time_best(entry.stage, [&] { staged.emplace(patch, live_views, silent); });
      time_best(entry.commit, [&] { staged->commit(); });
      expect_equal(live, after, trial.threads);
      time_best(trial.memcpy, [&] { copy(live, before, trial.threads); });

      entry.bytes = patch.size();
      if (passes++ == 0) trial.counts = inspect_patch(ByteView(patch)).counts;
      const uint64_t pass_bytes = trial.counts.dense_bytes;
      run.observer.progress({"bench", passes * pass_bytes, rounds * codecs.size() * pass_bytes});
    }
  }
  return trial;
}

}  // namespace pulse::cli
