#pragma once

#include "analysis/analysis.h"
#include "analysis/sample.h"
#include "analysis/trial.h"

namespace pulse {

// Each time is the process's CPU time over the threads, and the best of several rounds.
struct Timings {
  std::array<MethodTimes, kAllCodecs.size()> by_codec;
  MethodTimes paper;
};

// Encodes and applies the sample under each codec and the paper's method, and checks each result.
Timings time_sample(const Sample& sample, const RunOptions& run);

}  // namespace pulse
