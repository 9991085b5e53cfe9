// Measures each way to sync, and projects it to a deployment.
#include <atomic>
#include <cmath>

#include "analysis/compare.h"
#include "analysis/model_view.h"
#include "analysis/projection.h"
#include "analysis/timing.h"
#include "analysis/verdict.h"
#include "base/fail.h"
#include "base/parallel.h"

namespace pulse {
namespace {

// One of the encoder's tasks, so that every thread has work.
constexpr uint64_t kSampleBytesPerThread = 32 * kMiB;
constexpr uint64_t kMostSampleBytes = 512 * kMiB;

// Sizes for `step.dense_bytes` of weights, and times for `sample_bytes`.
struct Measurement {
  StepChange step;
  bool as_bf16 = false;
  uint64_t sample_bytes = 0;
  Timings timings;
};

Measurement measure_checkpoints(const fs::path& old_path, const fs::path& new_path,
                                uint64_t sample_bytes, const RunOptions& run) {
  Measurement found;
  for (const fs::path& path : {old_path, new_path}) {
    found.as_bf16 |= is_mostly(Dtype::kF32, *open_model(path)->layout());
  }
  const auto before = open_view(old_path, found.as_bf16);
  const auto after = open_view(new_path, found.as_bf16);
  check_same_model(*before->layout(), *after->layout(), old_path.string(), new_path.string());
  std::atomic<uint64_t> done = 0;
  const auto on_read = [&](uint64_t bytes) {
    run.observer.progress({"analyze", done += bytes, after->layout()->total_bytes()});
  };
  const CompareOptions options{.exact_dense_bytes = RunAnalysisOptions().exact_dense_bytes};
  found.step = compare(*before, *after, options, run, on_read).step;
  const Sample sample = sample_of(*before, *after, sample_bytes);
  if (sample.bytes == 0 || found.step.changed == 0) {
    fail(Code::kInvalidArgument, "{} and {} {}; give two checkpoints that are one step apart",
         quote(old_path.string()), quote(new_path.string()),
         sample.bytes == 0 ? "differ in every tensor's dtype" : "hold identical weights");
  }
  found.sample_bytes = sample.bytes;
  found.timings = time_sample(sample, run);
  return found;
}

Measurement measure_generated(double sparsity, uint64_t sample_bytes, const RunOptions& run) {
  const Sample sample = generate_sample(sparsity, sample_bytes, run);
  Measurement found{.sample_bytes = sample.bytes};
  found.timings = time_sample(sample, run);
  found.step.dense_bytes = sample.bytes;
  found.step.elements = sample.bytes / 2;
  found.step.bytes.paper = found.timings.paper.bytes;
  for (size_t i = 0; i < kAllCodecs.size(); ++i) {
    found.step.bytes.by_codec[i] = found.timings.by_codec[i].bytes;
  }
  return found;
}

struct Costs {
  SyncCost dense;
  SyncCost paper;
  std::vector<SyncCost> codecs;
};

Costs scale_up(const Measurement& found, double dense_bytes) {
  const auto bytes = [&](uint64_t measured) {
    return std::round(static_cast<double>(measured) * dense_bytes /
                      static_cast<double>(found.step.dense_bytes));
  };
  const auto seconds = [&](Seconds measured) {
    return measured.count() * dense_bytes / static_cast<double>(found.sample_bytes);
  };
  const MethodTimes& paper = found.timings.paper;
  const MethodTimes& anchor = found.timings.by_codec[static_cast<size_t>(Codec::kDense)];
  Costs costs{{.name = "dense", .patch_bytes = dense_bytes, .anchor_bytes = dense_bytes},
              {"paper", std::nullopt, bytes(found.step.bytes.paper), seconds(paper.diff),
               seconds(paper.apply()), dense_bytes}};
  for (size_t i = 0; i < kAllCodecs.size(); ++i) {
    const MethodTimes& timing = found.timings.by_codec[i];
    costs.codecs.push_back({"pulse", kAllCodecs[i], bytes(found.step.bytes.by_codec[i]),
                            seconds(timing.diff), seconds(timing.apply()),
                            bytes(found.step.bytes.of(Codec::kDense)), seconds(anchor.diff),
                            seconds(anchor.apply())});
  }
  return costs;
}

std::vector<Projection> project_codecs(const Costs& costs, const Deployment& deployment) {
  const Projection dense = project(costs.dense, deployment);
  const Projection paper = project(costs.paper, deployment);
  std::vector<Projection> codecs;
  for (const SyncCost& cost : costs.codecs) {
    codecs.push_back(project_with_quick_start(cost, deployment, dense, paper));
  }
  return codecs;
}

std::vector<Projection> project_methods(const Costs& costs, const Deployment& deployment) {
  return {project(costs.dense, deployment), project(costs.paper, deployment),
          best_codec(project_codecs(costs, deployment))};
}

void choose_flags(const Deployment& deployment, SyncPlan& plan) {
  const Projection& ours = plan.methods.back();
  plan.publish_flags = {"--codec", std::string(codec_name(*ours.codec)), "--gc"};
  if (ours.anchors_by_flag) {
    plan.publish_flags.insert(plan.publish_flags.end(),
                              {"--anchor-every", std::to_string(*ours.anchor_every)});
  }
  // Keeps the workers' polls to about a thousand a second, if the step allows.
  constexpr double kDefaultPoll = 0.25;
  const double poll =
      std::min(static_cast<double>(deployment.workers) / 1000, deployment.step_seconds / 10);
  plan.pull_flags = {"--follow"};
  if (poll > kDefaultPoll) {
    plan.pull_flags.insert(plan.pull_flags.end(), {"--poll", fmt::format("{:.3g}", poll)});
  }
}

void check_inputs(const PlanModel& model, const Deployment& deployment) {
  const auto expect = [](bool holds, std::string_view rule) {
    if (!holds) fail(Code::kInvalidArgument, "{}", rule);
  };
  const auto positive = [](std::optional<double> value) {
    return !value || (*value > 0 && std::isfinite(*value));
  };
  expect(model.checkpoints ? !model.sparsity : model.size && model.sparsity,
         "a plan needs either two checkpoints, or a size and a sparsity");
  expect(!model.sparsity || (*model.sparsity >= 0 && *model.sparsity <= 1),
         "the sparsity must be from 0 to 1");
  expect(!model.size || positive(model.size->amount), "the model's size must be above 0");
  expect(positive(deployment.step_seconds), "the step time must be above 0");
  expect(positive(deployment.bandwidth) && positive(deployment.upload_bandwidth) &&
             positive(deployment.store_bandwidth),
         "each bandwidth must be above 0");
  expect(deployment.workers > 0 && deployment.ranks > 0 && deployment.steps > 0,
         "there must be a worker, a rank and a step");
}

}  // namespace

SyncPlan plan_sync(const PlanModel& model, const Deployment& deployment, const RunOptions& run) {
  check_inputs(model, deployment);
  SyncPlan plan{.threads = thread_count(run.threads)};
  const uint64_t sample_bytes = std::min(kSampleBytesPerThread * plan.threads, kMostSampleBytes);
  const Measurement found = model.checkpoints
                                ? measure_checkpoints(model.checkpoints->first,
                                                      model.checkpoints->second, sample_bytes, run)
                                : measure_generated(*model.sparsity, sample_bytes, run);
  const auto elements = static_cast<double>(found.step.elements);
  const auto bytes = static_cast<double>(found.step.dense_bytes);
  const double scale =
      model.size ? model.size->amount / (model.size->in_bytes ? bytes : elements) : 1;
  plan.parameters = std::round(scale * elements);
  plan.dense_bytes = std::round(scale * bytes);
  plan.sparsity = model.sparsity.value_or(found.step.sparsity());
  plan.as_bf16 = found.as_bf16;
  plan.sample_bytes = found.sample_bytes;

  const Costs costs = scale_up(found, plan.dense_bytes);
  plan.methods = project_methods(costs, deployment);
  plan.codecs = project_codecs(costs, deployment);
  for (int exponent = 6; exponent <= 11; ++exponent) {
    for (const double digit : {1, 2, 5}) {
      Deployment other = deployment;
      other.bandwidth = digit * std::pow(10.0, exponent);
      plan.by_bandwidth.push_back({other.bandwidth, project_methods(costs, other)});
    }
  }
  choose_flags(deployment, plan);
  plan.verdict =
      verdict_on_saving(plan.methods.front().sync_seconds / plan.methods.back().sync_seconds);
  if (plan.verdict == Verdict::kYes && !plan.methods.back().keeps_up)
    plan.verdict = Verdict::kPartly;
  return plan;
}

}  // namespace pulse
