#pragma once

#include "analysis/analysis.h"
#include "analysis/sample.h"

namespace pulse {

struct Timing {
  uint64_t bytes = 0;
  Seconds encode = Seconds::max();
  Seconds apply = Seconds::max();
};

// Each time is the process's CPU time over the threads, and the best of several rounds.
struct Timings {
  std::array<Timing, kAllCodecs.size()> by_codec;
  Timing paper;
};

// Encodes and applies the sample under each codec and the paper's method, and checks each result.
Timings time_sample(const Sample& sample, const RunOptions& run);

}  // namespace pulse
