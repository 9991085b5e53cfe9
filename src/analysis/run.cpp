// The analysis of several checkpoints.
#include <atomic>
#include <set>

#include "analysis/compare.h"
#include "analysis/layer_kind.h"
#include "analysis/model_view.h"
#include "analysis/verdict.h"
#include "base/fail.h"
#include "patch/chain.h"
#include "patch/checkpoint_notes.h"

namespace pulse {
namespace {

// For each k above 1, the older checkpoint of each pair.
using PairPlan = std::map<size_t, std::vector<size_t>>;

PairPlan choose_pairs(size_t checkpoints, const RunAnalysisOptions& options) {
  if (options.pairs == 0) fail(Code::kInvalidArgument, "at least one pair is needed for each k");
  std::vector<size_t> ks = options.ks;
  for (size_t k = 2; options.ks.empty() && k < checkpoints; k *= 2) ks.push_back(k);
  PairPlan plan;
  for (const size_t k : ks) {
    if (k == 0 || k >= checkpoints) {
      fail(Code::kInvalidArgument, "k is {}, but {} checkpoints allow only 1 to {}", k, checkpoints,
           checkpoints - 1);
    }
    if (k == 1 || plan.contains(k)) continue;
    const size_t last = checkpoints - 1 - k;
    const size_t count = std::min(options.pairs, last + 1);
    for (size_t i = 0; i < count; ++i) {
      plan[k].push_back(count == 1 ? last : last * i / (count - 1));
    }
  }
  return plan;
}

KStepChange summarise(size_t k, const std::vector<StepChange>& pairs) {
  KStepChange summary{.k = k, .pairs = pairs.size()};
  for (const StepChange& pair : pairs) {
    summary.add(pair);
    summary.min_sparsity = std::min(summary.min_sparsity, pair.sparsity());
    summary.max_sparsity = std::max(summary.max_sparsity, pair.sparsity());
    for (const Codec codec : kAllCodecs) summary.bytes.of(codec) += pair.bytes.of(codec);
    summary.bytes.paper += pair.bytes.paper;
    summary.bytes.no_context += pair.bytes.no_context;
  }
  for (uint64_t& bytes : summary.bytes.by_codec) bytes /= pairs.size();
  summary.bytes.paper /= pairs.size();
  summary.bytes.no_context /= pairs.size();
  return summary;
}

class SeriesBuilder {
 public:
  void add_step(const Layout& before, const Layout& after, const Comparison& found) {
    series_.steps.push_back(found.step);
    series_.non_finite = found.moves.non_finite();
    moves_.add(found.moves);
    for (size_t tensor = 0; tensor < after.tensors().size(); ++tensor) {
      const TensorInfo& info = after.tensors()[tensor];
      NamedChange& entry = tensors_[info.name];
      if (entry.kind.empty()) entry = {{}, info.name, layer_kind(info)};
      entry.add({element_count(after, tensor), found.changed[tensor]});
      if (!find_same(before, info)) replaced_.insert(info.name);
    }
    for (const TensorInfo& info : before.tensors()) {
      if (!after.find(info.name)) removed_.insert(info.name);
    }
  }

  ChangeSeries finish() {
    std::map<std::string, Changed> kinds;
    for (auto& [name, entry] : tensors_) {
      kinds[entry.kind].add(entry);
      series_.by_tensor.push_back(std::move(entry));
    }
    for (const auto& [kind, sum] : kinds) series_.by_kind.push_back({sum, "", kind});
    series_.by_k.push_back(summarise(1, series_.steps));
    series_.by_size = moves_.by_size();
    series_.distances = moves_.distances();
    series_.became_non_finite = moves_.became_non_finite();
    series_.replaced.assign(replaced_.begin(), replaced_.end());
    series_.removed.assign(removed_.begin(), removed_.end());
    return std::move(series_);
  }

 private:
  ChangeSeries series_;
  MoveTally moves_;
  std::map<std::string, NamedChange> tensors_;
  std::set<std::string> replaced_;
  std::set<std::string> removed_;
};

// Holds two checkpoints open at a time, since each keeps its side files in memory.
ChangeSeries series_of(const std::vector<RunCheckpoint>& checkpoints, const PairPlan& plan,
                       bool as_bf16, uint64_t exact_dense_bytes, const RunOptions& run,
                       const std::function<void(uint64_t)>& on_read) {
  const auto open = [&](size_t index) { return open_view(checkpoints[index].path, as_bf16); };
  SeriesBuilder builder;
  std::unique_ptr<Weights> before = open(0);
  for (size_t index = 1; index < checkpoints.size(); ++index) {
    std::unique_ptr<Weights> after = open(index);
    builder.add_step(
        *before->layout(), *after->layout(),
        compare(*before, *after, {.moves = true, .exact_dense_bytes = exact_dense_bytes}, run,
                on_read));
    before = std::move(after);
  }
  ChangeSeries series = builder.finish();
  for (const auto& [k, starts] : plan) {
    std::vector<StepChange> pairs;
    for (const size_t start : starts) {
      StepChange pair = compare(*open(start), *open(start + k), {}, run, on_read).step;
      pair.bytes.of(Codec::kDense) = series.steps[start + k - 1].bytes.of(Codec::kDense);
      pairs.push_back(pair);
    }
    series.by_k.push_back(summarise(k, pairs));
  }
  return series;
}

// What the headers tell. Reading them first refuses a bad checkpoint before the long work.
struct Survey {
  std::vector<uint64_t> bytes;
  std::vector<uint64_t> bytes_as_bf16;
  std::map<Dtype, uint64_t> dtypes;
  bool any_f32 = false;
};

Survey survey(const std::vector<RunCheckpoint>& checkpoints, const RunOptions& run) {
  Survey found;
  LayoutPtr before;
  for (size_t index = 0; index < checkpoints.size(); ++index) {
    run.cancel.check();
    const auto model = open_model(checkpoints[index].path);
    const LayoutPtr& layout = model->layout();
    if (before) {
      check_same_model(*before, *layout, checkpoints[index - 1].path.string(),
                       checkpoints[index].path.string());
    }
    if (index + 1 == checkpoints.size()) note_left_out(*model, run.observer);
    found.dtypes = elements_by_dtype(*layout);
    const auto wide = found.dtypes.find(Dtype::kF32);
    found.bytes.push_back(layout->total_bytes());
    found.bytes_as_bf16.push_back(layout->total_bytes() -
                                  (wide == found.dtypes.end() ? 0 : 2 * wide->second));
    found.any_f32 |= is_mostly(Dtype::kF32, *layout);
    before = layout;
  }
  return found;
}

uint64_t bytes_to_compare(const std::vector<uint64_t>& bytes, const PairPlan& plan) {
  uint64_t total = 0;
  for (size_t index = 1; index < bytes.size(); ++index) total += bytes[index];
  for (const auto& [k, starts] : plan) {
    for (const size_t start : starts) total += bytes[start + k];
  }
  return total;
}

std::optional<std::pair<uint64_t, uint64_t>> steps_apart(const std::vector<RunCheckpoint>& list) {
  std::set<uint64_t> gaps;
  for (size_t index = 1; index < list.size(); ++index) {
    const std::optional<uint64_t>& from = list[index - 1].step;
    const std::optional<uint64_t>& to = list[index].step;
    if (from && to && *to > *from) gaps.insert(*to - *from);
  }
  if (gaps.empty()) return std::nullopt;
  return std::pair(*gaps.begin(), *gaps.rbegin());
}

Verdict judge_run(const RunAnalysis& analysis) {
  const ChangeSeries& series = analysis.served();
  // Steps that change nothing say nothing of those that do.
  double dense_bytes = 0;
  double patch_bytes = 0;
  for (const StepChange& step : series.steps) {
    if (step.changed == 0) continue;
    dense_bytes += static_cast<double>(step.dense_bytes);
    patch_bytes += static_cast<double>(step.bytes.of(Codec::kContext));
  }
  const bool diverged = series.non_finite > series.steps.back().elements / 100;
  if (patch_bytes == 0 || diverged) return Verdict::kUnknown;
  const Verdict verdict = verdict_on_saving(dense_bytes / patch_bytes);
  const bool far_apart = analysis.steps_apart && analysis.steps_apart->first > 1;
  return verdict == Verdict::kNo && far_apart ? Verdict::kUnknown : verdict;
}

}  // namespace

RunAnalysis analyze_run(const std::vector<RunCheckpoint>& checkpoints,
                        const RunAnalysisOptions& options, const RunOptions& run) {
  if (checkpoints.size() < 2) fail(Code::kInvalidArgument, "a run has two checkpoints or more");
  const PairPlan plan = choose_pairs(checkpoints.size(), options);
  const Survey found = survey(checkpoints, run);
  const uint64_t total = bytes_to_compare(found.bytes, plan) +
                         (found.any_f32 ? bytes_to_compare(found.bytes_as_bf16, plan) : 0);
  std::atomic<uint64_t> done = 0;
  const auto on_read = [&](uint64_t bytes) {
    run.observer.progress({"analyze", done += bytes, total});
  };
  const auto series = [&](bool as_bf16) {
    return series_of(checkpoints, plan, as_bf16, options.exact_dense_bytes, run, on_read);
  };

  RunAnalysis analysis{found.dtypes, series(false)};
  if (found.any_f32) analysis.as_bf16 = series(true);
  analysis.steps_apart = steps_apart(checkpoints);
  analysis.verdict = judge_run(analysis);
  return analysis;
}

}  // namespace pulse
