#pragma once

#include "analysis/move_tally.h"
#include "tensor/weights.h"

namespace pulse {

struct Comparison {
  StepChange step;
  std::vector<uint64_t> changed;  // For each of the new tensors.
  MoveTally moves;
};

// One pass, in which each chunk is read and scanned once for the counts and for every codec.
// Without `in_full` it leaves out `moves` and the size under the dense codec, the costliest.
// `on_read` hears how many more bytes of `after` are done, from any thread.
Comparison compare(const Weights& before, const Weights& after, bool in_full, const RunOptions& run,
                   const std::function<void(uint64_t)>& on_read);

// Throws kInvalidArgument if the two have no tensor's name and shape in common.
void check_same_model(const Layout& before, const Layout& after, const std::string& before_name,
                      const std::string& after_name);

}  // namespace pulse
