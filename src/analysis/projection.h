#pragma once

#include "pulse/analysis.h"

// From what a method costs to what a deployment sees. Arithmetic only.
namespace pulse {

Projection project(const SyncCost& cost, const Deployment& deployment);

// The quickest sync. Timings are noisy and bytes cost money, so the smallest within a tenth wins.
Projection best_codec(const std::vector<Projection>& codecs);

}  // namespace pulse
