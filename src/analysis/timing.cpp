#include "analysis/timing.h"

#include "analysis/paper_patch.h"
#include "base/parallel.h"
#include "patch/ranges.h"

namespace pulse {
namespace {

// It gets PULSE's scan and threads, and skips its SHA-256 of all weights. All of that is in its
// favour.
class PaperSampleMethod : public Method {
 public:
  uint64_t diff(std::span<const TensorView> before, std::span<const TensorView> after,
                const RunOptions& run) override {
    frames_.resize(before.size());
    std::vector<PaperWriter> writers(run.threads);
    std::vector<std::unique_ptr<codec::ChangeList>> lists(run.threads);
    for (auto& list : lists) list = std::make_unique_for_overwrite<codec::ChangeList>();
    parallel_for(frames_.size(), run.threads, [&](unsigned worker, size_t tensor) {
      run.cancel.check();
      frames_[tensor] = frame_of(before[tensor], after[tensor], writers[worker], *lists[worker]);
    });
    uint64_t bytes = 0;
    for (const PaperFrame& frame : frames_) bytes += frame.packed.size();
    return bytes;
  }

  void stage(std::span<const MutableTensorView> weights, const RunOptions& run) override {
    parallel_for(frames_.size(), run.threads, [&](unsigned, size_t tensor) {
      apply_paper_frame(frames_[tensor], weights[tensor]);
    });
  }

 private:
  static PaperFrame frame_of(const TensorView& before, const TensorView& after, PaperWriter& writer,
                             codec::ChangeList& changes) {
    const LaneFormat format = lane_format(before.info.dtype);
    writer.start(before.info, 0);
    for (size_t at = 0, end = before.data.size(); at < end; at += kCellBytes) {
      const size_t size = std::min<size_t>(kCellBytes, end - at);
      codec::kernels().scan(format, before.data.subspan(at, size), after.data.subspan(at, size),
                            changes);
      writer.add(at / format.bytes, changes);
    }
    return writer.finish();
  }

  std::vector<PaperFrame> frames_;
};

}  // namespace

Timings time_sample(const Sample& sample, const RunOptions& run) {
  constexpr uint64_t kRounds = 3;
  // People plan on machines that are busy training, and the wall clock would then choose a larger
  // patch for being quicker.
  MethodTimer timer(sample.before, sample.after, MethodTimer::Clock::kCpuForEachThread);
  const RunOptions silent{thread_count(run.threads), run.cancel};
  Timings timings;
  MemoryTimes memory;
  for (uint64_t round = 1; round <= kRounds; ++round) {
    for (size_t i = 0; i < kAllCodecs.size(); ++i) {
      CodecMethod codec(kAllCodecs[i]);
      timer.run_round(codec, silent, timings.by_codec[i], memory);
    }
    PaperSampleMethod paper;
    timer.run_round(paper, silent, timings.paper, memory);
    run.observer.progress({"measure", round * sample.bytes, kRounds * sample.bytes});
  }
  return timings;
}

}  // namespace pulse
