#pragma once

#include "analysis/report_parts.h"

// What `plan` prints.
namespace pulse::cli {

Json report_json(const SyncPlan& plan, const PlanModel& model, const Deployment& deployment);
Lines report_lines(const SyncPlan& plan, const PlanModel& model, const Deployment& deployment);

// A late round of LoCo leaves this share of the weights unchanged, if their size and the learning
// rate are the paper's. docs/research/results/loco.md has the measurement.
constexpr double kLocoSparsity = 0.65;
// Adds what a site of a LoCo run moves in a round, over the trainer's link.
void add_loco_round(const SyncPlan& plan, const Deployment& deployment, Json& json, Lines& lines);

}  // namespace pulse::cli
