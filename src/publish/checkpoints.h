#pragma once

#include "publish/job_log.h"
#include "publish/state.h"

namespace pulse {

// Publishes weights that have their files and can be read twice, and waits for the commit. `jobs`
// may be null.
Receipt publish_weights(const std::shared_ptr<Publisher::Impl>& publisher, const Weights& weights,
                        const VersionOptions& version, JobLog* jobs, const Cancel& cancel);

}  // namespace pulse
