#include "analysis/analysis.h"
#include "analysis/trial.h"
#include "command.h"
#include "pulse/version.h"
#include "reports.h"

namespace pulse::cli {
namespace {

constexpr const char* kCodecRow = "{:10}  {:>8}  {:>7}  {:>11}  {:>16}  {:>16}  {:>16}  {:>7}";

double bits_per_change(const CodecTrial& entry, const Trial& trial) {
  return ratio(8 * entry.bytes, trial.counts.changed);
}

// An anchor is the weights under the dense codec.
std::optional<double> anchor_share(const Trial& trial) {
  for (const CodecTrial& entry : trial.codecs) {
    if (entry.codec == Codec::kDense) return ratio(entry.bytes, trial.counts.dense_bytes);
  }
  return std::nullopt;
}

Json trial_json(const Trial& trial) {
  std::vector<Json> codecs;
  for (const CodecTrial& entry : trial.codecs) {
    codecs.push_back({{"codec", codec_name(entry.codec)},
                      {"bytes", entry.bytes},
                      {"ratio", ratio(trial.counts.dense_bytes, entry.bytes)},
                      {"bits_per_change", bits_per_change(entry, trial)},
                      {"diff_seconds", entry.diff},
                      {"stage_seconds", entry.stage},
                      {"commit_seconds", entry.commit},
                      {"diff_over_memcmp", entry.diff / trial.memcmp},
                      {"apply_over_memcmp", entry.apply() / trial.memcmp}});
  }
  return {{"simd", simd_target()},
          {"threads", trial.threads},
          {"dense_bytes", trial.counts.dense_bytes},
          {"elements", trial.counts.elements},
          {"changed", trial.counts.changed},
          {"share_changed", trial.counts.share_changed()},
          {"memcmp_seconds", trial.memcmp},
          {"memcpy_seconds", trial.memcpy},
          {"anchor_share", anchor_share(trial)},
          {"codecs", codecs}};
}

std::vector<std::string> describe(const Trial& trial, unsigned rounds) {
  const auto multiple = [&](Seconds time) { return fmt::format("{:.2f}x", time / trial.memcmp); };
  const auto cell = [&](Seconds time) {
    return fmt::format("{} {:>7}", time_text(time), multiple(time));
  };
  std::vector<std::string> lines = {
      fmt::format("{} in memory, {} changed; {}, {}, best of {}",
                  size_text(trial.counts.dense_bytes), percent_text(trial.counts.share_changed()),
                  simd_target(), count_text(trial.threads, "thread"), rounds),
      fmt::format(
          "memcmp {}, memcpy {}; each multiple is of memcmp, and apply is stage plus commit",
          time_text(trial.memcmp), time_text(trial.memcpy)),
      "",
      fmt::format(kCodecRow, "CODEC", "SIZE", "SMALLER", "BITS/CHANGE", "DIFF", "STAGE", "COMMIT",
                  "APPLY")};
  for (const CodecTrial& entry : trial.codecs) {
    lines.push_back(fmt::format(
        kCodecRow, codec_name(entry.codec), size_text(entry.bytes),
        fmt::format("{:.1f}x", ratio(trial.counts.dense_bytes, entry.bytes)),
        trial.counts.changed == 0 ? "-" : fmt::format("{:.2f}", bits_per_change(entry, trial)),
        cell(entry.diff), cell(entry.stage), cell(entry.commit), multiple(entry.apply())));
  }
  if (const std::optional<double> share = anchor_share(trial)) {
    lines.emplace_back();
    lines.push_back(fmt::format("an anchor is {} of dense", percent_text(*share)));
  }
  return lines;
}

class BenchCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "bench", "Measure each codec on two checkpoints in memory, beside memcmp");
    app.add_option("OLD", before_, "A safetensors file or a checkpoint folder")->required();
    app.add_option("NEW", after_, "The same tensors, after a step")->required();
    app.add_option("--codec", "Only this codec; repeatable (default: all four)")
        ->type_name("NAME")
        ->take_all()
        ->check(codec_names())
        ->each([this](const std::string& text) { codecs_.push_back(parse_codec(text).value()); });
    app.add_option("--rounds", rounds_, "Report the best of N (default 5)")
        ->type_name("N")
        ->transform(whole_number(1, 1000));
    add_threads_option(app);
    app.footer(examples({
        {"Time every codec", "pulse bench run/checkpoint-1 run/checkpoint-2"},
        {"Time the default codec on one thread",
         "pulse bench run/checkpoint-1 run/checkpoint-2 --codec context --threads 1"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    if (codecs_.empty()) codecs_.assign(kAllCodecs.begin(), kAllCodecs.end());
    const std::vector<Tensor> before = load_checkpoint(before_);
    run.cancel.check();
    const Trial trial = run_trial(before, load_checkpoint(after_), codecs_, rounds_, run);
    console.result(merged(trial_json(trial), {{"rounds", rounds_}}), describe(trial, rounds_));
  }

  std::filesystem::path before_;
  std::filesystem::path after_;
  std::vector<Codec> codecs_;
  unsigned rounds_ = 5;
};

}  // namespace

std::unique_ptr<Command> make_bench() { return std::make_unique<BenchCommand>(); }

}  // namespace pulse::cli
