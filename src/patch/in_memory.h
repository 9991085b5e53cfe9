#pragma once

#include "patch/live_model.h"
#include "pulse/patch.h"

// The calls of pulse/patch.h, for tensors on any device.
namespace pulse {

Bytes diff(const LiveModel& before, const LiveModel& after, const DiffOptions& options,
           const RunOptions& run);
std::string digest(const LiveModel& model, const RunOptions& run);
// `check_again` is for ModelWriter::write.
void apply(ByteView patch, const LiveModelPtr& model, const RunOptions& run,
           bool check_again = false);

}  // namespace pulse
