#pragma once

#include "analysis/analysis.h"

// From what a method costs to what a deployment sees. Arithmetic only.
namespace pulse {

Projection project(const SyncCost& cost, const Deployment& deployment);

// As `project`. But where the deployment leaves anchors open, and a new worker would start later
// than under `dense`, takes the longest interval that mends it, if that keeps up and uploads no
// more than `paper`.
Projection project_with_quick_start(const SyncCost& cost, const Deployment& deployment,
                                    const Projection& dense, const Projection& paper);

// The quickest sync. Timings are noisy and bytes cost money, so the smallest within a tenth wins.
Projection best_codec(const std::vector<Projection>& codecs);

}  // namespace pulse
