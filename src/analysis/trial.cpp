#include "analysis/trial.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <ctime>

#include "base/fail.h"
#include "base/parallel.h"

namespace pulse {
namespace {

// Long enough that the C library takes its path for large buffers.
constexpr size_t kBlockBytes = size_t{64} << 20;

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
  parallel_for(blocks.size(), threads, [&](unsigned /*worker*/, size_t block) {
    const auto [tensor, at] = blocks[block];
    const Bytes& bytes = from[tensor].data;
    work(&into[tensor].data[at], &bytes[at], std::min(kBlockBytes, bytes.size() - at));
  });
}

void copy_tensors_into(std::vector<Tensor>& into, const std::vector<Tensor>& from,
                       unsigned threads) {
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

void expect_same_tensors(const std::vector<Tensor>& before, const std::vector<Tensor>& after) {
  const auto [left, right] =
      std::mismatch(before.begin(), before.end(), after.begin(), after.end(),
                    [](const Tensor& one, const Tensor& other) { return one.info == other.info; });
  if (left == before.end() && right == after.end()) return;
  const bool left_first =
      right == after.end() || (left != before.end() && left->info.name < right->info.name);
  fail(Code::kUnsupported,
       "bench patches in place, so names, shapes and dtypes must match, and '{}' does not",
       (left_first ? left : right)->info.name);
}

}  // namespace

uint64_t CodecMethod::diff(std::span<const TensorView> before, std::span<const TensorView> after,
                           const RunOptions& run) {
  patch_ = pulse::diff(before, after, {codec_}, run);
  return patch_.size();
}

void CodecMethod::stage(std::span<const MutableTensorView> weights, const RunOptions& run) {
  staged_.emplace(patch_, weights, run);
}

MethodTimer::MethodTimer(const std::vector<Tensor>& before, const std::vector<Tensor>& after,
                         Clock clock)
    : before_(before), after_(after), clock_(clock) {
  expect_same_tensors(before, after);
  live_ = before;
}

void MethodTimer::run_round(Method& method, const RunOptions& run, MethodTimes& times,
                            MemoryTimes& memory) {
  const auto live = views_of<MutableTensorView>(live_);
  const auto before = views_of<TensorView>(before_);
  const auto after = views_of<TensorView>(after_);
  const auto now = [&]() -> Seconds {
    if (clock_ == Clock::kWall) return std::chrono::steady_clock::now().time_since_epoch();
    return Seconds(static_cast<double>(std::clock()) / CLOCKS_PER_SEC / run.threads);
  };
  const auto time_best = [&](Seconds& best, const auto& work) {
    const Seconds start = now();
    work();
    best = std::min(best, now() - start);
  };
  method.reset();
  time_best(memory.memcmp, [&] { expect_equal(live_, before_, run.threads); });
  time_best(times.diff, [&] { times.bytes = method.diff(before, after, run); });
  time_best(times.stage, [&] { method.stage(live, run); });
  time_best(times.commit, [&] { method.commit(); });
  expect_equal(live_, after_, run.threads);
  time_best(memory.memcpy, [&] { copy_tensors_into(live_, before_, run.threads); });
}

Trial run_trial(const std::vector<Tensor>& before, const std::vector<Tensor>& after,
                const std::vector<Codec>& codecs, unsigned rounds, const RunOptions& run) {
  MethodTimer timer(before, after);
  Trial trial;
  trial.threads = thread_count(run.threads);
  for (const Codec codec : codecs) trial.codecs.push_back({{}, codec});
  const RunOptions silent{.threads = trial.threads, .cancel = run.cancel};

  // Not from a codec under trial: a dense patch has no base, and so counts every weight.
  trial.counts =
      inspect_patch(diff(views_of<TensorView>(before), views_of<TensorView>(after), {}, silent))
          .counts;

  uint64_t passes = 0;
  for (unsigned round = 0; round < rounds; ++round) {
    for (CodecTrial& entry : trial.codecs) {
      CodecMethod method(entry.codec);
      timer.run_round(method, silent, entry, trial);
      ++passes;
      const uint64_t pass_bytes = trial.counts.dense_bytes;
      run.observer.progress({"bench", passes * pass_bytes, rounds * codecs.size() * pass_bytes});
    }
  }
  return trial;
}

}  // namespace pulse
