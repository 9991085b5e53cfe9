#include "analysis/quantities.h"
#include "analysis/run_report.h"
#include "analysis/run_verdict.h"
#include "analysis/weights_report.h"
#include "command.h"

namespace pulse::cli {
namespace {

class AnalyzeCommand : public Command {
  Usage usage() override {
    return {
        .name = "analyze",
        .summary = "Say whether PULSE will help a run, and why",
        .computes = true,
        .parameters = {
            operands("CHECKPOINT",
                     "A run's folder or its checkpoints to measure, or one to predict",
                     texts_into(paths_)),
            option("--lr", "RATE", "Predict for this learning rate (default for one: 3e-6)",
                   [this](const std::string& text) { lr_ = parse_learning_rate(text); }),
            option("--betas", "B1,B2", "Adam's betas (default 0.9,0.999)",
                   [this](const std::string& text) { betas_ = parse_betas(text); }),
            repeated(option("-k,--k", "K,...", "Compare checkpoints K apart (default 1,2,4,...)",
                            [this](const std::string& text) { add_ks(text); })),
            option("--pairs", "N", "The most pairs to compare for each K above 1 (default 8)",
                   number_into(options_.pairs, 1)),
            flag("--keep-order", "Do not sort checkpoints by the numbers in their paths",
                 keep_order_),
            flag("--exact", "Size the dense codec on all chunks of a large model, not a sample",
                 exact_),
            flag("--full", "List every step and tensor, and what each part of the coding saves",
                 in_full_),
        }};
  }

  void add_ks(const std::string& text) {
    const std::vector<std::string> items = list_items(text);
    for (const std::string& item : items.empty() ? Lines{text} : items) {
      options_.ks.push_back(parse_number(item, 1));
    }
  }

  void run(Console& console, const RunOptions& run) override {
    const std::vector<RunCheckpoint> checkpoints =
        find_checkpoints(paths_, keep_order_, run.observer);
    const std::string first = checkpoints[0].path.string();
    if (checkpoints.size() == 1) {
      if (!options_.ks.empty()) wrong_usage("--k needs several checkpoints");
      const WeightAnalysis found = predict(first, run);
      Lines lines = report_lines(found, first, in_full_);
      add_sentences(lines, verdict_text(found));
      return console.result(report_json(found, first), lines);
    }

    const auto prediction = lr_ || betas_ ? std::optional(predict(first, run)) : std::nullopt;
    if (exact_) options_.exact_dense_bytes = UINT64_MAX;
    const RunAnalysis found = analyze_run(checkpoints, options_, run);
    Lines lines = report_lines(found, checkpoints, in_full_);
    if (prediction) {
      const Lines more = report_lines(*prediction, first, in_full_);
      lines.emplace_back();
      lines.insert(lines.end(), more.begin(), more.end());
    }
    add_sentences(lines, verdict_text(found));
    console.result(
        report_json(found, checkpoints)
            .add("prediction",
                 prediction ? std::optional(report_json(*prediction, first)) : std::nullopt),
        lines);
  }

  [[nodiscard]] WeightAnalysis predict(const std::string& path, const RunOptions& run) const {
    Adam adam;
    adam.lr = lr_.value_or(adam.lr);
    if (betas_) std::tie(adam.beta1, adam.beta2) = *betas_;
    WeightAnalysis found = analyze_weights(path, adam, run);
    if (!lr_)
      run.observer.note(
          fmt::format("assumed a learning rate of {}; give yours with --lr", adam.lr));
    return found;
  }

  std::vector<std::filesystem::path> paths_;
  std::optional<double> lr_;
  std::optional<std::pair<double, double>> betas_;
  RunAnalysisOptions options_;
  bool keep_order_ = false;
  bool exact_ = false;
  bool in_full_ = false;
};

}  // namespace

std::unique_ptr<Command> make_analyze() { return std::make_unique<AnalyzeCommand>(); }

}  // namespace pulse::cli
