#include "analysis/plan_report.h"
#include "analysis/quantities.h"
#include "command.h"

namespace pulse::cli {
namespace {

template <typename Target>
Setter bandwidth_into(Target& target) {
  return [&target](const std::string& text) { target = parse_bandwidth(text); };
}

class PlanCommand : public Command {
  Usage usage() override {
    constexpr uint64_t kMost = 1'000'000'000;
    return {
        .name = "plan",
        .summary = "Project sync time, storage and egress, and choose the flags",
        .computes = true,
        .parameters = {
            any_operands("CHECKPOINT", "Two checkpoints one step apart, or a run's folder",
                         texts_into(paths_)),
            option("--size", "SIZE", "The model, as 7B or 14GB (default: the checkpoints')",
                   [this](const std::string& text) { model_.size = parse_model_size(text); }),
            option("--sparsity", "SHARE",
                   "Without checkpoints: what a step leaves unchanged, as 99%",
                   [this](const std::string& text) { model_.sparsity = parse_sparsity(text); }),
            required(option("--step-time", "TIME", "Between versions, as 50s or 6min (required)",
                            [this](const std::string& text) {
                              deployment_.step_seconds = parse_duration(text);
                            })),
            required(option("--bandwidth", "RATE",
                            "Of each worker, as 400Mbit/s or 50MB/s (required)",
                            bandwidth_into(deployment_.bandwidth))),
            option("--workers", "N", "Machines that download (default 1)",
                   number_into(deployment_.workers, 1, kMost)),
            option("--upload-bandwidth", "RATE", "Of each trainer rank (default: as --bandwidth)",
                   bandwidth_into(deployment_.upload_bandwidth)),
            option("--store-bandwidth", "RATE", "To all workers together (default: no limit)",
                   bandwidth_into(deployment_.store_bandwidth)),
            option("--ranks", "N", "Machines that each publish a part of the model (default 1)",
                   number_into(deployment_.ranks, 1, kMost)),
            option("--steps", "N", "The run's length, for storage and egress (default 400)",
                   number_into(deployment_.steps, 1, kMost)),
            option("--anchor-every", "K", "As for publish (default: the plan chooses)",
                   number_into(deployment_.anchor_every, 1, kMost)),
        }};
  }

  void run(Console& console, const RunOptions& run) override {
    if (!paths_.empty()) {
      take_checkpoints(run.observer);
    } else if (!model_.size || !model_.sparsity) {
      wrong_usage(
          "give two checkpoints, or both --size and --sparsity, as in --size 7B --sparsity 99%");
    } else if (*model_.sparsity < 0.5) {
      run.observer.warn(
          fmt::format("--sparsity is the share that stays the same, so {} change at each step",
                      share_text(1 - *model_.sparsity)));
    }
    const SyncPlan plan = plan_sync(model_, deployment_, run);
    console.result(report_json(plan, model_, deployment_), report_lines(plan, model_, deployment_));
  }

  void take_checkpoints(const Observer& observer) {
    if (model_.sparsity) wrong_usage("give either checkpoints or --sparsity, not both");
    const std::vector<RunCheckpoint> found = find_checkpoints(paths_, false, observer);
    if (found.size() < 2) {
      wrong_usage(fmt::format("'{}' is not two checkpoints; give two, or --size and --sparsity",
                              found[0].path.string()));
    }
    const RunCheckpoint& before = found[found.size() - 2];
    const RunCheckpoint& after = found.back();
    if (found.size() > 2) {
      observer.note(fmt::format("measuring the last two checkpoints, '{}' and '{}'",
                                before.path.string(), after.path.string()));
    }
    if (before.step && after.step && *after.step > *before.step + 1) {
      observer.note(
          fmt::format("by their names they are {} steps apart, and the plan takes that as one sync",
                      *after.step - *before.step));
    }
    model_.checkpoints = {before.path, after.path};
  }

  std::vector<std::filesystem::path> paths_;
  PlanModel model_;
  Deployment deployment_;
};

}  // namespace

std::unique_ptr<Command> make_plan() { return std::make_unique<PlanCommand>(); }

}  // namespace pulse::cli
