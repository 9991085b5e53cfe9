#pragma once

#include "receive/catch_up.h"

// Finds the version that some local weights are of, for a reader on its way to `target`. Only
// versions whose patches lead there more cheaply than an anchor are tried, and the last full one.
namespace pulse {

// Null if no such version has this digest.
ManifestPtr find_version_with(History& history, const ManifestPtr& target, const Hash& digest);

struct PartialMatch {
  Holding start;  // The version's weights: the seed's where they match, and else the stream's.
  size_t matched_tensors = 0;
  uint64_t downloaded_bytes = 0;
};

// For a seed that has other tensors than any version, or differs in some. `crcs` are its tensors'.
// Empty unless starting from it saves a download.
std::optional<PartialMatch> match_in_part(History& history, const ManifestPtr& target,
                                          const std::shared_ptr<const Weights>& seed,
                                          std::span<const uint64_t> crcs,
                                          const CatchUpOptions& options);

}  // namespace pulse
