#include "analysis/plan_report.h"

#include <functional>

#include "pulse/stream.h"

namespace pulse::cli {
namespace {

std::string volume_text(double bytes) {
  return scaled_text(bytes, {" B", " kB", " MB", " GB", " TB", " PB", " EB"});
}
std::string rate_text(double bits) {
  return scaled_text(bits, {" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s"});
}
std::string seconds_text(double seconds) {
  return seconds == 0 ? "-" : time_text(Seconds(seconds));
}

std::string with_flags(std::string command, const Lines& flags) {
  for (const std::string& word : flags) command += " " + word;
  return command;
}

std::string bottleneck_text(const Projection& ours, double step_seconds) {
  if (ours.download_seconds > step_seconds) return "download, so the workers need faster links";
  if (ours.apply_seconds > step_seconds) return "apply, so the workers need more threads";
  if (ours.upload_seconds > step_seconds)
    return "upload, so the trainer needs more --ranks or a faster link";
  if (ours.encode_seconds > step_seconds)
    return "encode, so the trainer needs more --ranks or threads";
  return "encode or upload once anchors count, so they must be rarer, or shared among more --ranks";
}

void add_cold_start(const SyncPlan& plan, const Deployment& deployment, Lines& text) {
  const Projection& dense = plan.methods.front();
  const Projection& ours = plan.methods.back();
  if (ours.cold_start_seconds > dense.cold_start_seconds) {
    const bool due_to_replay =
        ours.anchor_every && ours.anchor_apply_seconds < dense.cold_start_seconds;
    text.push_back(fmt::format(
        "A new worker starts in {}, against {} with dense copies, as {}.",
        seconds_text(ours.cold_start_seconds), seconds_text(dense.cold_start_seconds),
        due_to_replay
            ? "it replays the patches since an anchor; a lower --anchor-every trades upload for "
              "that"
            : "unpacking a full copy takes longer than downloading one; only more threads help"));
  } else if (ours.anchors_by_flag && deployment.anchor_every == 0) {
    text.push_back(
        fmt::format("--anchor-every {} lets a new worker start as soon as with dense copies. If "
                    "workers seldom join, leave it out, to upload less.",
                    *ours.anchor_every));
  }
}

Lines plan_verdict(const SyncPlan& plan, const Deployment& deployment) {
  const Projection& dense = plan.methods.front();
  const Projection& ours = plan.methods.back();
  constexpr std::array kOpenings = {"PULSE should help", "PULSE should help in part",
                                    "PULSE would not make syncs much quicker"};
  Lines text = {fmt::format(
      "{}: a sync is projected to take {} against {} dense, and egress to be {} smaller.",
      ours.sync_seconds > dense.sync_seconds ? "PULSE would make syncs slower"
                                             : kOpenings.at(static_cast<size_t>(plan.verdict)),
      seconds_text(ours.sync_seconds), seconds_text(dense.sync_seconds),
      times_text(dense.egress_bytes / ours.egress_bytes))};
  if (!ours.keeps_up) {
    text.push_back(fmt::format(
        "It would not keep up with a step of {}: a patch takes longer to {}. Or publish only every "
        "few steps.",
        seconds_text(deployment.step_seconds), bottleneck_text(ours, deployment.step_seconds)));
  } else if (ours.encode_seconds + ours.apply_seconds > ours.sync_seconds / 2) {
    text.push_back(
        fmt::format("Most of that time is computing, on this machine's {}: plan on a machine like "
                    "the workers, since more cores shorten it.",
                    count_text(plan.threads, "thread")));
  }
  if (ours.anchor_encode_seconds > deployment.step_seconds && ours.anchor_every) {
    text.push_back(
        fmt::format("Every {} steps, the next publish waits up to {} for an anchor's compression.",
                    *ours.anchor_every, seconds_text(ours.anchor_encode_seconds)));
  }
  add_cold_start(plan, deployment, text);
  if (plan.as_bf16) {
    text.emplace_back(
        "The checkpoints are F32, and this plan is for their cast to BF16: save them so, or use "
        "pulse_rl.Publisher, which casts a model by default.");
  }
  return text;
}

Json projection_json(const Projection& entry, const Deployment& deployment) {
  return {{"name", entry.name},
          {"codec", entry.codec ? std::optional(codec_name(*entry.codec)) : std::nullopt},
          {"patch_bytes", entry.patch_bytes},
          {"anchor_bytes", entry.anchor_bytes},
          {"anchor_every", entry.anchor_every},
          {"encode_seconds", entry.encode_seconds},
          {"upload_seconds", entry.upload_seconds},
          {"download_seconds", entry.download_seconds},
          {"apply_seconds", entry.apply_seconds},
          {"sync_seconds", entry.sync_seconds},
          {"anchor_encode_seconds", entry.anchor_encode_seconds},
          {"anchor_apply_seconds", entry.anchor_apply_seconds},
          {"link_utilisation", entry.link_utilisation},
          {"utilisation", entry.utilisation},
          {"bandwidth_for_90", entry.bandwidth_for_90},
          {"keeps_up", entry.keeps_up},
          {"cold_start_seconds", entry.cold_start_seconds},
          {"storage_bytes", entry.storage_bytes},
          {"upload_bytes_per_step", entry.upload_bytes_per_step},
          {"egress_bytes_per_step", entry.egress_bytes / static_cast<double>(deployment.steps)},
          {"egress_bytes", entry.egress_bytes}};
}

void add_methods(Lines& lines, const SyncPlan& plan, uint64_t steps) {
  std::vector<Lines> rows = {{"PROJECTED", "DENSE", "THE PAPER'S", "PULSE"}};
  const auto add_text = [&](std::string label,
                            const std::function<std::string(const Projection&)>& cell) {
    rows.push_back(mapped(plan.methods, cell));
    rows.back().insert(rows.back().begin(), std::move(label));
  };
  const auto add = [&](std::string label, double Projection::*field,
                       std::string (*format)(double)) {
    add_text(std::move(label), [&](const Projection& entry) { return format(entry.*field); });
  };
  add("a step's patch", &Projection::patch_bytes, volume_text);
  add("sync time", &Projection::sync_seconds, seconds_text);
  add("  encode", &Projection::encode_seconds, seconds_text);
  add("  upload", &Projection::upload_seconds, seconds_text);
  add("  download", &Projection::download_seconds, seconds_text);
  add("  apply", &Projection::apply_seconds, seconds_text);
  add("utilisation, waiting for all that", &Projection::utilisation, share_text);
  add("utilisation, waiting for the download", &Projection::link_utilisation, share_text);
  add("  which is 90% at", &Projection::bandwidth_for_90, rate_text);
  add_text("keeps up with the steps",
           [](const Projection& entry) { return entry.keeps_up ? "yes" : "no"; });
  add_text("anchors", [](const Projection& entry) {
    if (!entry.anchor_every) return std::string("-");
    return fmt::format("{} every {}", volume_text(entry.anchor_bytes), *entry.anchor_every);
  });
  add("cold start", &Projection::cold_start_seconds, seconds_text);
  add("upload a step, with anchors", &Projection::upload_bytes_per_step, volume_text);
  add(fmt::format("storage after {}", count_text(steps, "step")), &Projection::storage_bytes,
      volume_text);
  add("egress by then, with first copies", &Projection::egress_bytes, volume_text);
  add_table(lines, rows);
}

}  // namespace

Json report_json(const SyncPlan& plan, const PlanModel& model, const Deployment& deployment) {
  const auto projection = [&](const Projection& entry) {
    return projection_json(entry, deployment);
  };
  const auto link = [](const LinkChoice& choice) {
    Json utilisation;
    for (const Projection& entry : choice.methods)
      utilisation[std::string(entry.name)] = entry.link_utilisation;
    return Json{{"bandwidth", choice.bandwidth},
                {"link_utilisation", utilisation},
                {"best_codec", codec_name(*choice.methods.back().codec)}};
  };
  return merged(report_of_kind("plan"),
                {{"parameters", plan.parameters},
                 {"dense_bytes", plan.dense_bytes},
                 {"sparsity", plan.sparsity},
                 {"step_seconds", deployment.step_seconds},
                 {"bandwidth", deployment.bandwidth},
                 {"upload_bandwidth", deployment.upload_bandwidth.value_or(deployment.bandwidth)},
                 {"store_bandwidth", deployment.store_bandwidth},
                 {"workers", deployment.workers},
                 {"ranks", deployment.ranks},
                 {"steps", deployment.steps},
                 {"measured",
                  {{"source", model.checkpoints ? "checkpoints" : "generated"},
                   {"sample_bytes", plan.sample_bytes},
                   {"threads", plan.threads},
                   {"as_bf16", plan.as_bf16}}},
                 {"methods", mapped(plan.methods, projection)},
                 {"codecs", mapped(plan.codecs, projection)},
                 {"by_bandwidth", mapped(plan.by_bandwidth, link)},
                 {"flags", plan.publish_flags},
                 {"pull_flags", plan.pull_flags},
                 {"verdict", report_json(plan.verdict, plan_verdict(plan, deployment))}});
}

void add_loco_round(const SyncPlan& plan, const Deployment& deployment, Json& json, Lines& lines) {
  // How many times fewer than FP32, in the default mode, as a mean over the sites. They are the
  // least that benchmarks/loco/quality.py accepts.
  constexpr double kFewerUp = 40;
  constexpr double kFewerDown = 30;
  const double up = 4 * plan.parameters / kFewerUp;
  const double down = 4 * plan.parameters / kFewerDown;
  const double seconds = 8 * (up + down) /
                         deployment.upload_bandwidth.value_or(deployment.bandwidth) /
                         static_cast<double>(deployment.ranks);
  json["loco"] = {{"upload_bytes", up}, {"download_bytes", down}, {"link_seconds", seconds}};
  add_sentences(
      lines,
      {fmt::format("Under LoCo, each site also sends about {} and receives {} in a round, which "
                   "takes {} on the trainer's link. The site that closes the round receives "
                   "every other site's message.",
                   volume_text(up), volume_text(down), seconds_text(seconds))});
}

Lines report_lines(const SyncPlan& plan, const PlanModel& model, const Deployment& deployment) {
  Lines lines = {
      fmt::format("{} weights, {}, {} sparse; a step every {}; {} at {}",
                  weights_text(plan.parameters), volume_text(plan.dense_bytes),
                  share_text(plan.sparsity), seconds_text(deployment.step_seconds),
                  count_text(deployment.workers, "worker"), rate_text(deployment.bandwidth)),
      fmt::format(
          fmt::runtime(
              model.checkpoints
                  ? "measured here: sizes on your checkpoints, and speeds on {} of them with {}"
                  : "measured here: sizes and speeds on {} of generated weights with {}"),
          size_text(plan.sample_bytes), count_text(plan.threads, "thread"))};
  add_methods(lines, plan, deployment.steps);
  std::vector<Lines> rows = {{"CODEC", "PATCH", "ENCODE", "APPLY", "SYNC TIME", ""}};
  for (const Projection& entry : plan.codecs) {
    rows.push_back({std::string(codec_name(*entry.codec)), volume_text(entry.patch_bytes),
                    seconds_text(entry.encode_seconds), seconds_text(entry.apply_seconds),
                    seconds_text(entry.sync_seconds),
                    entry.codec == plan.methods.back().codec ? "best" : ""});
  }
  add_table(lines, rows);
  add_sentences(lines, plan_verdict(plan, deployment));
  lines.insert(
      lines.end(),
      {"", with_flags("  pulse publish CHECKPOINT STREAM", plan.publish_flags),
       with_flags("  pulse pull STREAM DIR", plan.pull_flags),
       fmt::format("--gc deletes what the last {} versions, {} anchors and pins do not need",
                   *Retention().versions, Retention().anchors)});
  return lines;
}

}  // namespace pulse::cli
