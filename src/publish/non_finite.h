#pragma once

#include "holder/mirror.h"

// A version's count of weights that are NaN or infinite. It comes from the last version's count and
// the changes that the encoder has listed, so its cost follows the size of the change.
namespace pulse {

// What the ranks' encoders found in one version.
struct NonFiniteEvidence {
  codec::NonFiniteChange change;
  bool full = false;
  bool same_tensors = true;  // Every shard was compared with its old bytes, and none was dropped.
};

struct NonFiniteTally {
  uint64_t held = 0;
  uint64_t infinite = 0;  // Only these can be masks. A NaN is never meant to be there.
};

// `last` is the version before, if there is one. Empty if the evidence does not settle the count,
// and the weights must be counted.
std::optional<NonFinite> non_finite_after(const Manifest* last, const NonFiniteEvidence& evidence);
// The same, once the weights have been counted.
NonFinite non_finite_after(const Manifest* last, const NonFiniteEvidence& evidence,
                           const NonFiniteTally& tally);
// Corrects a first version's count: an infinity where its base has a finite weight is no mask.
NonFinite first_on_base(const NonFinite& counted, uint64_t turned_since_base);

NonFiniteTally count_non_finite(const Mirror::Slots& slots, const RunOptions& run);

void warn_of_non_finite(const VersionInfo& info, const Observer& observer);

}  // namespace pulse
