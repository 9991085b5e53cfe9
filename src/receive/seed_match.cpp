#include "receive/seed_match.h"

#include "base/parallel.h"
#include "receive/seed.h"
#include "stream/crc_list.h"
#include "stream/route.h"

namespace pulse {
namespace {

uint64_t patches_cost(const Manifest& from, const Manifest& to) {
  return to.patch_bytes - from.patch_bytes + kPatchOverhead * (to.version - from.version);
}

// What a reader with nothing at hand downloads for this version.
uint64_t cost_from_scratch(const Manifest& version) {
  const uint64_t base =
      version.anchor.on_base && version.base_model ? version.base_model->bytes : 0;
  return base + version.anchor.bytes + version.patch_bytes - version.anchor.patch_bytes;
}

// Visits the versions that are worth starting from, newest first, until `visit` returns true.
void walk_back(History& history, const ManifestPtr& target,
               const std::function<bool(const ManifestPtr&)>& visit) {
  const uint64_t oldest = target->last_full;
  try {
    for (ManifestPtr manifest = target; !visit(manifest) && manifest->version > oldest;) {
      uint64_t next = manifest->version - 1;
      if (patches_cost(*manifest, *target) > cost_from_scratch(*target)) {
        // Patches from further back cost more than an anchor. Try only the last full version, in
        // case no anchor works.
        next = oldest;
      } else {
        history.read_ahead_down(next, target->version, /*singles=*/2, [&] { return oldest; });
      }
      manifest = history.manifest(next);
    }
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
  }
}

using SeedCrcs = std::vector<std::optional<uint64_t>>;  // For each tensor of the target's layout.

struct Candidate {
  ManifestPtr manifest;
  std::vector<uint64_t> crcs;
  uint64_t cost = UINT64_MAX;  // The download that is left.
};

// A seed that only has extra tensors gives a version's digest, and needs no list of CRCs.
std::optional<Candidate> find_by_digest(History& history, const ManifestPtr& target,
                                        const Layout& layout, const SeedCrcs& seed) {
  Candidate found;
  for (const std::optional<uint64_t>& crc : seed) {
    if (!crc) return std::nullopt;
    found.crcs.push_back(*crc);
  }
  found.manifest = find_version_with(history, target, weights_digest(layout, found.crcs));
  return found.manifest ? std::optional(found) : std::nullopt;
}

std::optional<Candidate> find_by_lists(History& history, const ManifestPtr& target,
                                       const Layout& layout, const SeedCrcs& seed) {
  std::vector<ManifestPtr> versions;
  walk_back(history, target, [&](const ManifestPtr& version) {
    if (version->has_crc_list && version->counts.tensors == seed.size() &&
        version->counts.dense_bytes == layout.total_bytes()) {
      versions.push_back(version);
    }
    return false;
  });
  // Garbage collection has deleted the lists of old versions, so an absent one is not tried again.
  StreamAccess access = history.stream().access();
  access.retry_delays.clear();
  std::mutex mutex;
  Candidate best;
  parallel_for(versions.size(), access.workers(access.transfers), [&](unsigned, size_t item) {
    Candidate next{versions[item]};
    try {
      next.crcs = fetch_crc_list(access, *next.manifest, layout, history.cancel());
    } catch (const Error& error) {
      if (!is_damage(error) && error.code() != Code::kDenied) throw;
      return;
    }
    double lacking = 0;
    for (size_t tensor = 0; tensor < seed.size(); ++tensor) {
      if (seed[tensor] != next.crcs[tensor]) lacking += static_cast<double>(layout.bytes(tensor));
    }
    lacking /= static_cast<double>(layout.total_bytes());
    next.cost =
        patches_cost(*next.manifest, *target) +
        static_cast<uint64_t>(lacking * static_cast<double>(cost_from_scratch(*next.manifest)));
    const std::lock_guard lock(mutex);
    if (next.cost < best.cost) best = std::move(next);
  });
  // A few frozen tensors match any version, and are not worth a second pass over the rest.
  return best.cost < cost_from_scratch(*target) / 16 * 15 ? std::optional(best) : std::nullopt;
}

}  // namespace

ManifestPtr find_version_with(History& history, const ManifestPtr& target, const Hash& digest) {
  ManifestPtr found;
  walk_back(history, target, [&](const ManifestPtr& version) {
    if (version->target.weights == digest) found = version;
    return found != nullptr;
  });
  return found;
}

std::optional<PartialMatch> match_in_part(History& history, const ManifestPtr& target,
                                          const std::shared_ptr<const Weights>& seed,
                                          std::span<const uint64_t> crcs,
                                          const CatchUpOptions& options) {
  LayoutPtr layout = fetch_layout(history, *target, {});
  SeedCrcs own;
  for (const TensorInfo& info : layout->tensors()) {
    const std::optional<size_t> tensor = find_same(*seed->layout(), info);
    own.push_back(tensor ? std::optional(crcs[*tensor]) : std::nullopt);
  }
  if (own == SeedCrcs(own.size())) return std::nullopt;
  std::optional<Candidate> found = find_by_digest(history, target, *layout, own);
  if (!found) found = find_by_lists(history, target, *layout, own);
  if (!found) return std::nullopt;
  const Manifest& version = *found->manifest;
  if (version.target.files != layout->files_digest()) layout = fetch_layout(history, version, {});
  if (layout->tensors().size() != own.size()) return std::nullopt;

  PartialMatch match{{Position::of(version), layout}};
  auto tensors = std::make_shared<BaseTensors>();
  TensorNames lacking;
  if (options.download.subset) match.start.only.emplace();
  for (const Range& whole : whole_tensors(*layout)) {
    const TensorInfo& info = layout->tensors()[whole.tensor];
    BaseTensors::Entry& entry = tensors->entries[info.name] = {info};
    if (!is_wanted(options.download.subset, info)) continue;
    if (match.start.only) match.start.only->push_back({whole, found->crcs[whole.tensor]});
    if (own[whole.tensor] == found->crcs[whole.tensor]) {
      entry = {info, seed, seed->layout()->find(info.name).value()};
      ++match.matched_tensors;
    } else {
      lacking.insert(info.name);
    }
  }
  if (!lacking.empty()) {
    CatchUpOptions without_seed = options;
    without_seed.seed.clear();
    const OpenVersion rest = open_version(history, found->manifest, without_seed, lacking);
    match.downloaded_bytes = rest.downloaded_bytes;
    for (const std::string& name : lacking) {
      BaseTensors::Entry& entry = tensors->entries.at(name);
      entry = {entry.info, rest.weights, layout->find(name).value()};
    }
  }
  match.start.weights = gathered_weights(layout, tensors);
  return match;
}

}  // namespace pulse
