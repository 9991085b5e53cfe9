#pragma once

#include "holder/mirror.h"
#include "patch/staged_changes.h"
#include "receive/journey.h"

// Bringing a mirror of whole tensors to the end of a replay.
namespace pulse {

// Decodes straight into the mirror, over any old bytes, and returns each tensor's CRC. The mirror
// is left unsettled.
std::vector<uint64_t> overwrite_mirror(Mirror& mirror, const Replay& replay, const RunOptions& run);

// Labels the mirror as a version.
void settle_mirror(Mirror& mirror, const LayoutPtr& layout, std::span<const uint64_t> crcs,
                   const Position& position);

// Travels, and leaves the mirror settled at the target. `own` is the mirror's weights as the
// journey holds them, if it does: they then change only once the result is proved, and the changes
// are returned. But many patches, whose changes are far past `budget`, are decoded only once,
// straight into the mirror, which cancelling does not stop. After a throw the mirror is as it was,
// or unsettled.
std::unique_ptr<StagedChanges> move_mirror(Mirror& mirror, const Weights* own, Journey& journey,
                                           uint64_t budget);

}  // namespace pulse
