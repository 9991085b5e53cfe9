#pragma once

#include "pulse/patch.h"

// Times ways to make and apply a patch in memory, for `pulse bench`, `pulse plan` and the
// benchmarks.
namespace pulse {

// A way to encode the change between two sets of weights, and to apply it.
class Method {
 public:
  virtual ~Method() = default;
  // Frees the last round's output. This is not timed.
  virtual void reset() {}
  // Keeps the patch, and returns its size.
  virtual uint64_t diff(std::span<const TensorView> before, std::span<const TensorView> after,
                        const RunOptions& run) = 0;
  virtual void stage(std::span<const MutableTensorView> weights, const RunOptions& run) = 0;
  virtual void commit() {}
};

class CodecMethod : public Method {
 public:
  explicit CodecMethod(Codec codec) : codec_(codec) {}
  void reset() override { patch_ = Bytes(); }
  uint64_t diff(std::span<const TensorView> before, std::span<const TensorView> after,
                const RunOptions& run) override;
  void stage(std::span<const MutableTensorView> weights, const RunOptions& run) override;
  void commit() override { staged_->commit(); }

 private:
  Codec codec_;
  Bytes patch_;
  std::optional<StagedPatch> staged_;
};

// Each time is the best of all rounds.
struct MethodTimes {
  uint64_t bytes = 0;
  Seconds diff = Seconds::max();
  Seconds stage = Seconds::max();
  Seconds commit = Seconds::max();

  [[nodiscard]] Seconds apply() const { return stage + commit; }
};

struct MemoryTimes {
  Seconds memcmp = Seconds::max();  // Of two equal copies of the weights.
  Seconds memcpy = Seconds::max();
};

// Times methods on one pair of checkpoints. It holds a third copy of the weights, which it patches.
// `before` and `after` must outlive it.
class MethodTimer {
 public:
  enum class Clock { kWall, kCpuForEachThread };

  MethodTimer(const std::vector<Tensor>& before, const std::vector<Tensor>& after,
              Clock clock = Clock::kWall);
  // Times the baselines and the method in turn, so that a noisy machine slows them alike, and
  // checks that the patched weights are exactly `after`. `run.threads` must not be 0.
  void run_round(Method& method, const RunOptions& run, MethodTimes& times, MemoryTimes& memory);

 private:
  const std::vector<Tensor>& before_;
  const std::vector<Tensor>& after_;
  std::vector<Tensor> live_;
  Clock clock_;
};

struct CodecTrial : MethodTimes {
  Codec codec = Codec::kContext;
};

struct Trial : MemoryTimes {
  unsigned threads = 0;
  ChangeCounts counts;
  std::vector<CodecTrial> codecs;
};

// Every round takes each codec in turn.
Trial run_trial(const std::vector<Tensor>& before, const std::vector<Tensor>& after,
                const std::vector<Codec>& codecs, unsigned rounds, const RunOptions& run);

}  // namespace pulse
