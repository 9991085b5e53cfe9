#include "analysis/plan_report.h"
#include "analysis/quantities.h"
#include "command.h"

namespace pulse::cli {
namespace {

class PlanCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "plan", "Project sync time, storage and egress, and choose the flags");
    const CLI::Validator count = whole_number(1, 1'000'000'000);
    app.add_option("CHECKPOINT", paths_, "Two checkpoints one step apart, or a run's folder");
    app.add_option("--size", "The model, as 7B or 14GB (default: the checkpoints')")
        ->type_name("SIZE")
        ->each([this](const std::string& text) { model_.size = parse_model_size(text); });
    app.add_option("--sparsity", "Without checkpoints: what a step leaves unchanged, as 99%")
        ->type_name("SHARE")
        ->each([this](const std::string& text) { model_.sparsity = parse_sparsity(text); });
    app.add_option("--step-time", "Between versions, as 50s or 6min (required)")
        ->type_name("TIME")
        ->required()
        ->each(
            [this](const std::string& text) { deployment_.step_seconds = parse_duration(text); });
    app.add_option("--bandwidth", "Of each worker, as 400Mbit/s or 50MB/s (required)")
        ->type_name("RATE")
        ->required()
        ->each([this](const std::string& text) { deployment_.bandwidth = parse_bandwidth(text); });
    app.add_option("--workers", deployment_.workers, "Machines that download (default 1)")
        ->type_name("N")
        ->transform(count);
    app.add_option("--upload-bandwidth", "Of each trainer rank (default: as --bandwidth)")
        ->type_name("RATE")
        ->each([this](const std::string& text) {
          deployment_.upload_bandwidth = parse_bandwidth(text);
        });
    app.add_option("--store-bandwidth", "To all workers together (default: no limit)")
        ->type_name("RATE")
        ->each([this](const std::string& text) {
          deployment_.store_bandwidth = parse_bandwidth(text);
        });
    app.add_option("--ranks", deployment_.ranks,
                   "Machines that each publish a part of the model (default 1)")
        ->type_name("N")
        ->transform(count);
    app.add_option("--steps", deployment_.steps,
                   "The run's length, for storage and egress (default 400)")
        ->type_name("N")
        ->transform(count);
    app.add_option("--anchor-every", deployment_.anchor_every,
                   "As for publish (default: the plan chooses)")
        ->type_name("K")
        ->transform(count);
    app.add_flag("--loco", loco_,
                 "Each version is a round of LoCo: add what a site sends, and assume its sparsity");
    add_threads_option(app);
    app.footer(examples({
        {"Plan from a run's last two checkpoints",
         "pulse plan run --step-time 50s --bandwidth 400Mbit/s --workers 16"},
        {"Plan for a model that you have not trained yet",
         "pulse plan --size 7B --sparsity 99% --step-time 6min --bandwidth 1Gbit/s"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    if (loco_ && paths_.empty() && !model_.sparsity) model_.sparsity = kLocoSparsity;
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
    Json json = report_json(plan, model_, deployment_);
    Lines lines = report_lines(plan, model_, deployment_);
    if (loco_) add_loco_round(plan, deployment_, json, lines);
    console.result(json, lines);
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
  bool loco_ = false;
};

}  // namespace

std::unique_ptr<Command> make_plan() { return std::make_unique<PlanCommand>(); }

}  // namespace pulse::cli
