#pragma once

#include <utility>

#include "analysis/run_verdict.h"

// What `analyze` prints for several checkpoints.
namespace pulse::cli {

inline JsonObject report_json(const PatchSizes& sizes) {
  JsonObject json;
  for (const Codec codec : kAllCodecs) json.add(codec_name(codec), sizes.of(codec));
  return json.add("paper", sizes.paper);
}

inline JsonObject with_counts(JsonObject json, const Changed& counts) {
  return json.add("elements", counts.elements)
      .add("changed", counts.changed)
      .add("sparsity", counts.sparsity());
}

inline JsonObject with_series(JsonObject json, const ChangeSeries& series) {
  std::vector<JsonObject> steps;
  for (const StepChange& step : series.steps) {
    steps.push_back(
        with_counts(JsonObject().add("from", steps.size()).add("to", steps.size() + 1), step)
            .add("dense_bytes", step.dense_bytes)
            .add("bytes", report_json(step.bytes)));
  }
  std::vector<JsonObject> distances;
  for (const uint64_t count : series.distances) {
    const uint64_t from = uint64_t{1} << distances.size();
    distances.push_back(JsonObject()
                            .add("from", from)
                            .add("to", 2 * from - 1)
                            .add("changed", count)
                            .add("share", ratio(count, move_count(series))));
  }
  const auto apart = [](const KStepChange& entry) {
    return JsonObject()
        .add("k", entry.k)
        .add("pairs", entry.pairs)
        .add("sparsity", entry.sparsity())
        .add("min_sparsity", entry.min_sparsity)
        .add("max_sparsity", entry.max_sparsity)
        .add("bytes", report_json(entry.bytes));
  };
  const auto named = [](const NamedChange& entry) {
    JsonObject head;
    if (!entry.name.empty()) head.add("name", entry.name);
    return with_counts(head.add("kind", entry.kind), entry);
  };
  const auto bin = [](const SizeChange& entry) {
    return with_counts(JsonObject().add("from", entry.from).add("to", entry.to), entry);
  };
  return json.add("elements", series.steps.back().elements)
      .add("dense_bytes", series.steps.back().dense_bytes)
      .add("sparsity", series.by_k[0].sparsity())
      .add("steps", steps)
      .add("by_k", mapped(series.by_k, apart))
      .add("by_kind", mapped(series.by_kind, named))
      .add("by_tensor", mapped(series.by_tensor, named))
      .add("by_size", mapped(series.by_size, bin))
      .add("distances", distances)
      .add("replaced", series.replaced)
      .add("removed", series.removed)
      .add("non_finite", series.non_finite)
      .add("became_non_finite", series.became_non_finite);
}

inline JsonObject report_json(const RunAnalysis& found,
                              const std::vector<RunCheckpoint>& checkpoints) {
  const auto checkpoint = [](const RunCheckpoint& entry) {
    return JsonObject().add("path", entry.path.string()).add("step", entry.step);
  };
  const JsonObject head = report_of_kind("run")
                              .add("checkpoints", mapped(checkpoints, checkpoint))
                              .add("dtypes", report_json(found.dtypes));
  return with_series(head, found.stored)
      .add("as_bf16", found.as_bf16 ? std::optional(with_series({}, *found.as_bf16)) : std::nullopt)
      .add("verdict", report_json(found.verdict, verdict_text(found)));
}

inline Lines size_headings(Lines row) {
  row.insert(row.end(), {"SPARSITY", "CONTEXT", "VALUES", "VALUES-LZ4", "DENSE", "PAPER'S"});
  return row;
}

inline Lines with_sizes(Lines row, const Changed& counts, const PatchSizes& sizes) {
  row.push_back(share_text(counts.sparsity()));
  for (const uint64_t bytes : sizes.by_codec) row.push_back(size_text(bytes));
  row.push_back(size_text(sizes.paper));
  return row;
}

inline void add_steps(Lines& lines, const ChangeSeries& series,
                      const std::vector<RunCheckpoint>& checkpoints, bool in_full) {
  constexpr size_t kMostRows = 12;
  const auto label = [&](size_t index) {
    const RunCheckpoint& entry = checkpoints[index];
    return entry.step ? std::to_string(*entry.step) : entry.path.string();
  };
  const size_t count = series.steps.size();
  const size_t shown = in_full ? count : std::min(count, kMostRows);
  std::vector<Lines> rows = {size_headings({"STEP"})};
  for (size_t row = 0; row < shown; ++row) {
    const size_t i = shown == count ? row : row * (count - 1) / (shown - 1);
    rows.push_back(with_sizes({fmt::format("{} > {}", label(i), label(i + 1))}, series.steps[i],
                              series.steps[i].bytes));
  }
  add_table(lines, rows);
  if (shown < count) lines.push_back(fmt::format("{} of {} steps; --full lists all", shown, count));
  if (count == 1) return;
  rows = {size_headings({"K APART", "PAIRS"})};
  for (const KStepChange& entry : series.by_k) {
    rows.push_back(
        with_sizes({std::to_string(entry.k), std::to_string(entry.pairs)}, entry, entry.bytes));
  }
  add_table(lines, rows);
}

// Each row's shares of all weights and of all changes, and its own sparsity.
inline void add_breakdown(Lines& lines, const std::string& heading, const Changed& all,
                          const std::vector<std::pair<std::string, Changed>>& parts) {
  if (parts.empty()) return;
  std::vector<Lines> rows = {{heading, "OF WEIGHTS", "OF CHANGES", "SPARSITY"}};
  for (const auto& [label, part] : parts) {
    rows.push_back({label, share_text(ratio(part.elements, all.elements)),
                    share_text(ratio(part.changed, all.changed)), share_text(part.sparsity())});
  }
  add_table(lines, rows);
}

inline void add_layers(Lines& lines, const ChangeSeries& series, bool in_full) {
  constexpr size_t kMostTensors = 5;
  const auto labelled = [](const NamedChange& entry) {
    return std::pair<std::string, Changed>(entry.name.empty() ? entry.kind : entry.name, entry);
  };
  add_breakdown(lines, "KIND", series.by_k[0], mapped(series.by_kind, labelled));
  auto tensors = mapped(series.by_tensor, labelled);
  const bool abridged = !in_full && tensors.size() > kMostTensors;
  if (abridged) {
    std::stable_sort(tensors.begin(), tensors.end(), [](const auto& left, const auto& right) {
      return left.second.sparsity() < right.second.sparsity();
    });
    tensors.resize(kMostTensors);
  }
  add_breakdown(lines, abridged ? "LEAST SPARSE TENSORS" : "TENSOR", series.by_k[0], tensors);
}

inline void add_moves(Lines& lines, const ChangeSeries& series) {
  // The smallest thousandth of the weights would take dozens of rows.
  std::vector<std::pair<std::string, Changed>> sizes;
  Changed open;
  for (const SizeChange& bin : series.by_size) {
    open.add(bin);
    if (sizes.empty() && open.elements < series.by_k[0].elements / 1000) continue;
    const std::string from = sizes.empty() ? "0" : fmt::format("{:.1e}", bin.from);
    sizes.emplace_back(fmt::format("{:7} to {:.1e}", from, bin.to), std::exchange(open, {}));
  }
  add_breakdown(lines, "SIZE |W|", series.by_k[0], sizes);
  if (series.distances.empty()) return;

  constexpr size_t kMostColumns = 7;
  std::vector<Lines> rows = {{"VALUES MOVED"}, {"of changes"}};
  uint64_t rest = move_count(series);
  for (size_t i = 0; i < std::min(series.distances.size(), kMostColumns); ++i) {
    const bool is_tail = i + 1 == kMostColumns;
    rows[0].push_back(i == 0    ? "1"
                      : is_tail ? fmt::format("{}+", 1 << i)
                                : fmt::format("{}-{}", 1 << i, (2 << i) - 1));
    rows[1].push_back(share_text(ratio(is_tail ? rest : series.distances[i], move_count(series))));
    rest -= series.distances[i];
  }
  add_table(lines, rows);
}

// All but the verdict.
inline Lines report_lines(const RunAnalysis& found, const std::vector<RunCheckpoint>& checkpoints,
                          bool in_full) {
  const StepChange& last = found.stored.steps.back();
  Lines lines = {
      fmt::format("{} checkpoints of {} weights, {}, {}", checkpoints.size(),
                  weights_text(last.elements), size_text(last.dense_bytes),
                  dtypes_text(found.dtypes)),
      "sparsity is the share of weights that stay bit-identical; sizes are of whole patches"};
  add_steps(lines, found.stored, checkpoints, in_full);
  if (found.as_bf16) {
    lines.insert(lines.end(), {"", "from here on, with F32 cast to BF16:"});
    add_steps(lines, *found.as_bf16, checkpoints, in_full);
  }
  if (found.served().by_k[0].changed == 0) return lines;
  add_layers(lines, found.served(), in_full);
  add_moves(lines, found.served());
  return lines;
}

}  // namespace pulse::cli
