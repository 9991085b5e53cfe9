#pragma once

#include "patch/replay.h"

namespace pulse {

// Runs `pass` over a replay of at least one patch, whose base came from the user, and checks the
// digests before and after. Throws kWrongBase if the base is at fault, and else kCorrupt.
void prove_patches(const Replay& replay, const RunOptions& run,
                   const std::function<ReplayProof()>& pass);

// Throws kWrongBase unless `digest` is the one that the patch starts from.
void check_base_digest(const PatchIndex& patch, const Hash& digest);

}  // namespace pulse
