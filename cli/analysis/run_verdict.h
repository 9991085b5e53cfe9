#pragma once

#include "analysis/report_parts.h"

namespace pulse::cli {

// The sentences with which `analyze` ends, for several checkpoints.
Lines verdict_text(const RunAnalysis& found);

// The changes that have a distance: those between finite floats.
uint64_t move_count(const ChangeSeries& series);

}  // namespace pulse::cli
