#pragma once

#include "json_object.h"
#include "pulse/stream.h"

// The parts of results that several commands share.
namespace pulse::cli {

class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

JsonObject json_of(const PatchInfo& patch);
JsonObject json_of(const CheckpointInfo& checkpoint);
JsonObject json_of(const VersionInfo& version);

// 0 if `whole` is 0.
double ratio(uint64_t part, uint64_t whole);
// "15.4 kB, 393x smaller than 6.04 MB dense"
std::string saving_text(uint64_t bytes, uint64_t dense_bytes);
// "38 tensors, 6.04 MB, digest ..."
std::string summary_text(const CheckpointInfo& checkpoint);

}  // namespace pulse::cli
