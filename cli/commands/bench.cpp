#include "command.h"
#include "pulse/version.h"
#include "reports.h"
#include "trial.h"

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

JsonObject trial_json(const Trial& trial) {
  std::vector<JsonObject> codecs;
  for (const CodecTrial& entry : trial.codecs) {
    codecs.push_back(JsonObject()
                         .add("codec", codec_name(entry.codec))
                         .add("bytes", entry.bytes)
                         .add("ratio", ratio(trial.counts.dense_bytes, entry.bytes))
                         .add("bits_per_change", bits_per_change(entry, trial))
                         .add("diff_seconds", entry.diff)
                         .add("stage_seconds", entry.stage)
                         .add("commit_seconds", entry.commit)
                         .add("diff_over_memcmp", entry.diff / trial.memcmp)
                         .add("apply_over_memcmp", (entry.stage + entry.commit) / trial.memcmp));
  }
  return JsonObject()
      .add("simd", simd_target())
      .add("threads", trial.threads)
      .add("dense_bytes", trial.counts.dense_bytes)
      .add("elements", trial.counts.elements)
      .add("changed", trial.counts.changed)
      .add("share_changed", trial.counts.share_changed())
      .add("memcmp_seconds", trial.memcmp)
      .add("memcpy_seconds", trial.memcpy)
      .add("anchor_share", anchor_share(trial))
      .add("codecs", codecs);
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
        cell(entry.diff), cell(entry.stage), cell(entry.commit),
        multiple(entry.stage + entry.commit)));
  }
  if (const std::optional<double> share = anchor_share(trial)) {
    lines.emplace_back();
    lines.push_back(fmt::format("an anchor is {} of dense", percent_text(*share)));
  }
  return lines;
}

class BenchCommand : public Command {
  Usage usage() override {
    return {
        .name = "bench",
        .summary = "Measure each codec on two checkpoints in memory, beside memcmp",
        .computes = true,
        .parameters = {
            operand("OLD", "A safetensors file or a checkpoint folder", text_into(before_)),
            operand("NEW", "The same tensors, after a step", text_into(after_)),
            repeated(option(
                "--codec", "NAME", "Only this codec; repeatable (default: all four)",
                [this](const std::string& name) { codecs_.push_back(parse_codec_name(name)); })),
            option("--rounds", "N", "Report the best of N (default 5)",
                   number_into(rounds_, 1, 1000)),
        }};
  }

  void run(Console& console, const RunOptions& run) override {
    if (codecs_.empty())
      codecs_ = {Codec::kContext, Codec::kValues, Codec::kValuesLz4, Codec::kDense};
    const std::vector<Tensor> before = load_checkpoint(before_);
    run.cancel.check();
    const Trial trial = run_trial(before, load_checkpoint(after_), codecs_, rounds_, run);
    console.result(trial_json(trial).add("rounds", rounds_), describe(trial, rounds_));
  }

  std::filesystem::path before_;
  std::filesystem::path after_;
  std::vector<Codec> codecs_;
  unsigned rounds_ = 5;
};

}  // namespace

std::unique_ptr<Command> make_bench() { return std::make_unique<BenchCommand>(); }

}  // namespace pulse::cli
