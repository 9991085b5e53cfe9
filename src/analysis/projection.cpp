#include "analysis/projection.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "pulse/stream.h"

namespace pulse {
namespace {

constexpr uint64_t kPaperAnchorEvery = 50;

// Empty if every version is a full copy. `spare_seconds` is a step's time left on the upload link.
std::optional<uint64_t> anchor_interval(const SyncCost& cost, const Deployment& deployment,
                                        double anchor_seconds, double spare_seconds) {
  if (cost.name == "paper") return kPaperAnchorEvery;
  if (!cost.codec || cost.codec == Codec::kDense) return std::nullopt;
  if (deployment.anchor_every != 0) return deployment.anchor_every;
  // The publisher's rule: due by size or count, but started only once the last is up.
  constexpr double kLongestChain = 256;
  const double due = std::min(kLongestChain, cost.anchor_bytes / cost.patch_bytes);
  const double free = spare_seconds > 0 ? anchor_seconds / spare_seconds : 0;
  return static_cast<uint64_t>(std::ceil(std::clamp(std::max(due, free), 1.0, 1e15)));
}

// After `steps` steps, under the default retention policy, which is also the paper's.
double stored_bytes(const SyncCost& cost, std::optional<uint64_t> anchor_every, uint64_t steps) {
  const Retention policy;
  if (!anchor_every) {
    const uint64_t copies = std::min(steps + 1, cost.codec ? *policy.versions : policy.anchors);
    return static_cast<double>(copies) * cost.patch_bytes;
  }
  const uint64_t oldest_kept = steps + 1 - std::min(steps + 1, *policy.versions);
  const uint64_t first_needed = oldest_kept / *anchor_every;
  const uint64_t made = steps / *anchor_every + 1;
  const uint64_t anchors = std::max(made - first_needed, std::min(made, policy.anchors));
  const uint64_t patches = steps - first_needed * *anchor_every;
  return static_cast<double>(anchors) * cost.anchor_bytes +
         static_cast<double>(patches) * cost.patch_bytes;
}

}  // namespace

Projection project(const SyncCost& cost, const Deployment& deployment) {
  const double step = deployment.step_seconds;
  const auto workers = static_cast<double>(deployment.workers);
  const auto ranks = static_cast<double>(deployment.ranks);
  const double up_rate = deployment.upload_bandwidth.value_or(deployment.bandwidth) * ranks / 8;
  const double down_rate =
      std::min(deployment.bandwidth, deployment.store_bandwidth.value_or(INFINITY) / workers) / 8;

  Projection out{cost};
  out.encode_seconds /= ranks;
  out.anchor_encode_seconds /= ranks;
  out.upload_seconds = cost.patch_bytes / up_rate;
  out.download_seconds = cost.patch_bytes / down_rate;
  out.sync_seconds =
      out.encode_seconds + out.upload_seconds + out.download_seconds + out.apply_seconds;
  out.link_utilisation = step / (step + out.download_seconds);
  out.utilisation = step / (step + out.sync_seconds);
  out.bandwidth_for_90 = 9 * 8 * cost.patch_bytes / step;

  out.anchor_every =
      anchor_interval(cost, deployment, cost.anchor_bytes / up_rate, step - out.upload_seconds);
  out.anchors_by_flag = cost.codec && out.anchor_every && deployment.anchor_every != 0;
  const double anchor_rate = out.anchor_every ? 1 / static_cast<double>(*out.anchor_every) : 0;
  out.upload_bytes_per_step = cost.patch_bytes + anchor_rate * cost.anchor_bytes;
  out.keeps_up = std::max({out.encode_seconds + anchor_rate * out.anchor_encode_seconds,
                           out.upload_bytes_per_step / up_rate, out.download_seconds,
                           out.apply_seconds}) <= step;

  // One worker joins at a random time, so it has the store to itself and meets half a chain.
  const double lone_rate =
      std::min(deployment.bandwidth, deployment.store_bandwidth.value_or(INFINITY)) / 8;
  const uint64_t longest_chain = std::min(out.anchor_every.value_or(1) - 1, deployment.steps);
  const auto overlapped = [&](double bytes, double apply_seconds) {
    return std::max(bytes / lone_rate, apply_seconds);
  };
  out.cold_start_seconds =
      overlapped(cost.anchor_bytes, cost.anchor_apply_seconds) +
      static_cast<double>(longest_chain) / 2 * overlapped(cost.patch_bytes, cost.apply_seconds);
  out.storage_bytes = stored_bytes(cost, out.anchor_every, deployment.steps);
  out.egress_bytes =
      workers * (cost.anchor_bytes + static_cast<double>(deployment.steps) * cost.patch_bytes);
  return out;
}

Projection project_with_quick_start(const SyncCost& cost, const Deployment& deployment,
                                    const Projection& dense, const Projection& paper) {
  const auto starts_late = [&](const Projection& entry) {
    return entry.cold_start_seconds > dense.cold_start_seconds;
  };
  Projection given = project(cost, deployment);
  if (given.anchors_by_flag || !given.anchor_every || !starts_late(given)) return given;
  const auto with_interval = [&](uint64_t interval) {
    Deployment other = deployment;
    other.anchor_every = interval;
    return project(cost, other);
  };
  uint64_t soon = 1;
  for (uint64_t late = *given.anchor_every; late - soon > 1;) {
    const uint64_t middle = std::midpoint(soon, late);
    (starts_late(with_interval(middle)) ? late : soon) = middle;
  }
  const Projection quick = with_interval(soon);
  const bool pays = !starts_late(quick) && quick.keeps_up &&
                    quick.upload_bytes_per_step <= paper.upload_bytes_per_step;
  return pays ? quick : given;
}

Projection best_codec(const std::vector<Projection>& codecs) {
  double quickest = INFINITY;
  for (const Projection& entry : codecs) quickest = std::min(quickest, entry.sync_seconds);
  const auto rank = [&](const Projection& entry) {
    return std::pair(entry.sync_seconds > 1.1 * quickest, entry.patch_bytes);
  };
  return *std::min_element(codecs.begin(), codecs.end(), [&](const auto& left, const auto& right) {
    return rank(left) < rank(right);
  });
}

}  // namespace pulse
