#pragma once

#include "json.h"
#include "pulse/stream.h"

// The parts of results that several commands share.
namespace pulse::cli {

Json json_of(const PatchInfo& patch);
Json json_of(const CheckpointInfo& checkpoint);
Json json_of(const VersionInfo& version);

// "0.61% changed, 15.4 kB, 393x smaller than 6.04 MB dense"
std::string change_text(const VersionInfo& info);
// 0 if `whole` is 0.
double ratio(uint64_t part, uint64_t whole);
// "15.4 kB, 393x smaller than 6.04 MB dense"
std::string saving_text(uint64_t bytes, uint64_t dense_bytes);
// "38 tensors, 6.04 MB, digest ..."
std::string summary_text(const CheckpointInfo& checkpoint);

}  // namespace pulse::cli
