#pragma once

#include "pulse/patch.h"
#include "tensor/checkpoint.h"

// What users are told of a checkpoint.
namespace pulse {

void note_left_out(const Checkpoint& checkpoint, const Observer& observer);
CheckpointInfo describe_checkpoint(const Layout& layout, const Hash& digest);

}  // namespace pulse
