#pragma once

#include "analysis/trial.h"

// Published ways to send a step. Each patches in place as it stages, and has no commit.
namespace pulse::bench {

// Row gaps as uint8, column gaps as uint16 and new values under zstd, and both sides take the
// SHA-256 of the new weights.
std::unique_ptr<Method> make_paper_method();
// The XOR of all the weights, under zstd.
std::unique_ptr<Method> make_xor_method();
// Flat gaps as uint16, and the XOR of each changed weight, each under zstd.
std::unique_ptr<Method> make_gaps_xor_method();

}  // namespace pulse::bench
