#pragma once

#include "analysis/trial.h"

// Ways to send all the weights. Like ZipNN, each compresses into fresh memory and stages into fresh
// memory. Its commit only copies the result to where the round checks it, and is no part of its
// time.
namespace pulse::bench {

std::unique_ptr<Method> make_pulse_anchor();
std::unique_ptr<Method> make_zstd_anchor();

}  // namespace pulse::bench
