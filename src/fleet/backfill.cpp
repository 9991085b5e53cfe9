#include "fleet/backfill.h"

#include <algorithm>

#include "stream/router.h"
#include "stream/upkeep/inventory.h"

namespace pulse {

bool Backfill::run(const Cancel& cancel) {
  constexpr unsigned kRunsBetweenFullLooks = 30;
  History source(replica_.source(), replica_.options().trust, cancel);
  History own(replica_.stream(), {}, cancel);
  const uint64_t head = replica_.head()->version;
  const uint64_t floor = replica_.source_floor(cancel);
  // If the replica has been told to keep less than the source does, that holds.
  const uint64_t own_floor = read_number(replica_.store(), keys::kFloor, cancel).value_or(0);
  const uint64_t kept_from = std::min(head, std::max(floor, own_floor));
  if (has_checked_) {
    find_new_anchors(own, head);
  } else {
    check_versions(source, kept_from, head);
  }
  searched_ = head + 1;
  const bool is_full_look = runs_++ % kRunsBetweenFullLooks == 0;
  if (const ManifestPtr newest = replica_.head(); is_full_look && newest->base_model)
    payloads_.copy_base(source, *newest->base_model);
  copy_awaited_anchors(source, own, kept_from, is_full_look || floor > collected_floor_);

  const bool must_collect = floor > collected_floor_ && floor <= head;
  const bool pins_wait =
      (!has_checked_ || must_collect || pins_.lacks_data()) && carry_pins(source);
  if (!has_checked_ && own_floor <= floor) copy_old_anchors(source, own, kept_from);
  has_checked_ = true;
  if (must_collect) collect(source, own, floor);
  return pins_wait;
}

// Null if the source's is damaged too.
ManifestPtr Backfill::mended_manifest(History& source, History& own, uint64_t version) {
  try {
    return own.manifest(version);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
  }
  try {
    ManifestPtr manifest = source.manifest(version);
    if (replica_.copy_manifest(source, version))
      replica_.count([](CopyReport& report) { ++report.repaired; });
    return manifest;
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    replica_.note_problem(fmt::format("version {} cannot be copied: {}", version, error.what()));
    return nullptr;
  }
}

void Backfill::check_versions(History& source, uint64_t floor, uint64_t head) {
  constexpr size_t kBatch = 64;
  const bool reads_back = replica_.options().repair;
  History own(replica_.stream(), {}, source.cancel());
  const Inventory inventory = Inventory::take(own, head);
  std::vector<PayloadCopier::Item> batch;
  const uint64_t first = reads_back ? 0 : floor;
  for (uint64_t version = first; version <= head; ++version) {
    own.read_ahead_up(version, first, head);
    const ManifestPtr manifest = mended_manifest(source, own, version);
    if (!manifest) continue;
    const bool is_whole = inventory.has_whole(manifest->data, version);
    // An anchor stands in for the patch of the oldest version that is kept.
    const bool is_kept = version > floor || (version == floor && manifest->full());
    const bool lacks_list = manifest->has_crc_list && !inventory.crc_lists.contains(version);
    if (is_whole ? reads_back || (is_kept && lacks_list) : is_kept)
      batch.push_back({manifest, VersionPayload::of_version(*manifest)});
    if (version >= floor && manifest->may_have_anchor()) awaited_.insert(version);
    if (batch.size() == kBatch) mend_patches(source, std::exchange(batch, {}));
  }
  mend_patches(source, std::move(batch));
}

void Backfill::mend_patches(History& source, std::vector<PayloadCopier::Item> batch) {
  payloads_.copy(source, batch);
  for (const PayloadCopier::Item& item : batch) {
    const Manifest& manifest = *item.manifest;
    if (!item.damage) {
      if (item.was_needed) replica_.count([](CopyReport& report) { ++report.repaired; });
    } else if (manifest.version + (manifest.full() ? 1 : 0) >
               replica_.source_floor(source.cancel())) {
      replica_.note_problem(
          fmt::format("version {} cannot be copied: {}", manifest.version, item.damage->what()));
    }
  }
}

// Each manifest names the last version whose anchor was started, so only those are read.
void Backfill::find_new_anchors(History& own, uint64_t head) {
  for (uint64_t end = head + 1; end > searched_;) {
    try {
      end = own.manifest(end - 1)->anchor_started;
      if (end >= searched_) awaited_.insert(end);
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      --end;
    }
  }
}

// The newest go first, since a new worker starts from those.
void Backfill::copy_awaited_anchors(History& source, History& own, uint64_t floor,
                                    bool asks_for_all) {
  // An anchor that has failed never gets a record, so only the newest are asked for each time.
  constexpr unsigned kAlwaysAwaited = 2;
  awaited_.erase(awaited_.begin(), awaited_.lower_bound(floor));
  unsigned absent = 0;
  for (const uint64_t version : std::vector(awaited_.rbegin(), awaited_.rend())) {
    const ManifestPtr manifest = mended_manifest(source, own, version);
    if (!manifest || copy_anchor(source, manifest)) {
      awaited_.erase(version);
    } else if (++absent == kAlwaysAwaited && !asks_for_all) {
      return;
    }
  }
}

// The source keeps its newest few anchors from before the floor, so the search ends soon after
// them.
void Backfill::copy_old_anchors(History& source, History& own, uint64_t floor) {
  constexpr unsigned kMostAbsentInARow = 8;
  unsigned absent = 0;
  for (uint64_t end = floor; end > 0 && absent < kMostAbsentInARow;) {
    const ManifestPtr manifest = mended_manifest(source, own, --end);
    if (!manifest) continue;
    if (manifest->may_have_anchor()) {
      absent = copy_anchor(source, manifest) ? 0 : absent + 1;
    } else {
      end = manifest->anchor_started + 1;
    }
  }
}

// Returns false if the anchor has no record, or none yet.
bool Backfill::copy_anchor(History& source, const ManifestPtr& manifest) {
  try {
    return payloads_.copy_anchor(source, manifest);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    // A collector deletes the record before the data.
    if (source.store().size(keys::anchor(manifest->version), source.cancel())) {
      replica_.note_problem(fmt::format("the anchor of version {} cannot be copied: {}",
                                        manifest->version, error.what()));
    }
    return true;
  }
}

bool Backfill::carry_pins(History& source) {
  PinCopier::Waiting waiting = pins_.carry(source.cancel());
  std::erase_if(waiting.for_data,
                [&](uint64_t version) { return hopeless_pins_.contains(version); });
  if (waiting.for_data.empty()) return waiting.for_versions;
  for (const uint64_t version : waiting.for_data) copy_route(source, version);
  const PinCopier::Waiting still = pins_.carry(source.cancel());
  for (const uint64_t version : still.for_data) {
    if (!waiting.for_data.contains(version)) continue;
    replica_.note_problem(
        fmt::format("a pin names version {}, which the replica cannot restore", version));
  }
  return still.for_versions || !still.for_data.empty();
}

void Backfill::copy_route(History& source, uint64_t version) {
  try {
    Router router(source);
    const ManifestPtr target = source.manifest(version);
    const std::optional<std::vector<VersionPayload>> route = router.payloads_from_scratch(*target);
    if (!route) router.fail_no_route(*target);
    std::vector<PayloadCopier::Item> patches;
    for (const VersionPayload& payload : *route) {
      const ManifestPtr manifest = source.manifest(payload.version);
      if (manifest->may_have_anchor()) payloads_.copy_anchor(source, manifest);
      if (!payload.is_anchor) patches.push_back({manifest, payload});
    }
    payloads_.copy(source, patches);
    for (const PayloadCopier::Item& patch : patches) {
      if (patch.damage) throw Error(*patch.damage);
    }
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    hopeless_pins_.insert(version);
    replica_.note_problem(
        fmt::format("the pinned version {} cannot be copied: {}", version, error.what()));
  }
}

// The source's `gc` may have been given any policy, so this goes by what that has left.
void Backfill::collect(History& source, History& own, uint64_t floor) {
  const Cancel& cancel = source.cancel();
  uint64_t anchors = 0;
  std::vector<StoredObject> records = own.store().list(std::string(keys::kAnchors), cancel);
  std::ranges::reverse(records);
  for (const StoredObject& record : records) {
    const auto version = keys::version_in(record.key.substr(keys::kAnchors.size()));
    if (!version || own.has_tombstone(*version)) continue;
    if (*version < floor && !source.store().size(record.key, cancel)) break;
    ++anchors;
  }
  replica_.check_claim(cancel);
  const CopyOptions& options = replica_.options();
  const GcReport collected = collect_garbage(
      replica_.stream(), {.keep_versions = 1, .keep_anchors = anchors, .keep_from = floor},
      {options.threads, cancel, options.observer});
  replica_.count([&](CopyReport& report) { report.deleted_objects += collected.objects; });
  collected_floor_ = floor;
}

}  // namespace pulse
