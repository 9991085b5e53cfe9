#pragma once

#include "pulse/patch.h"

// The measurements behind `pulse bench`.
namespace pulse::cli {

struct CodecTrial {
  Codec codec = Codec::kContext;
  uint64_t bytes = 0;
  Seconds diff = Seconds::max();
  Seconds stage = Seconds::max();
  Seconds commit = Seconds::max();
};

// Each time is the best of all rounds.
struct Trial {
  unsigned threads = 0;
  ChangeCounts counts;
  Seconds memcmp = Seconds::max();  // Of two equal copies of the weights.
  Seconds memcpy = Seconds::max();
  std::vector<CodecTrial> codecs;
};

// Holds three copies of the weights. Every round times the baselines and each codec in turn, so
// that a noisy machine slows them alike, and checks that the patched weights are exactly `after`.
Trial run_trial(const std::vector<Tensor>& before, const std::vector<Tensor>& after,
                const std::vector<Codec>& codecs, unsigned rounds, const RunOptions& run);

}  // namespace pulse::cli
