#pragma once

#include "checkpoint/checkpoint.h"
#include "pulse/patch.h"

// What users are told of a checkpoint.
namespace pulse {

void note_left_out(const Checkpoint& checkpoint, const Observer& observer);
CheckpointInfo describe_checkpoint(const Layout& layout, const Hash& digest);

}  // namespace pulse
