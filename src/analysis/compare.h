#pragma once

#include "analysis/move_tally.h"
#include "tensor/weights.h"

namespace pulse {

struct CompareOptions {
  bool moves = false;
  // As in RunAnalysisOptions. If empty, the size under the dense codec is left out.
  std::optional<uint64_t> exact_dense_bytes;
};

struct Comparison {
  StepChange step;
  std::vector<uint64_t> changed;  // For each of the new tensors.
  MoveTally moves;
};

// One pass, in which each chunk is read once for the counts and for every codec. `on_read` hears
// how many more bytes of `after` are done, from any thread.
Comparison compare(const Weights& before, const Weights& after, const CompareOptions& options,
                   const RunOptions& run, const std::function<void(uint64_t)>& on_read);

}  // namespace pulse
