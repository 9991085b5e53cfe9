#include "fleet/version_copier.h"

#include "base/parallel.h"
#include "stream/base_model.h"

namespace pulse {

VersionCopier::VersionCopier(Replica& replica)
    : replica_(replica),
      watcher_({.trust = replica.options().trust, .observer = replica.options().observer}),
      payloads_(replica, PayloadCopier::Priority::kFirst) {}

ManifestPtr VersionCopier::last_ready() const {
  return ready_.empty() ? replica_.head() : ready_.back().manifest;
}

uint64_t VersionCopier::next_version() const {
  const ManifestPtr last = last_ready();
  return last ? last->version + 1 : 0;
}

void VersionCopier::catch_up(const Stream& source, const Cancel& cancel) {
  if (!is_open_) {
    replica_.open(cancel);
    hint_ = read_number(replica_.store(), keys::kLatest, cancel);
    is_open_ = true;
  }
  const ManifestPtr last = last_ready();
  std::optional<Position> held = last ? std::optional(Position::of(*last)) : std::nullopt;
  try {
    watcher_.with_selected_version(source, {}, held, cancel,
                                   [&](History& history, const ManifestPtr& head) {
                                     replica_.claim(head, cancel);
                                     if (!last_ready() && head->base_model)
                                       start_on_base(history, *head->base_model);
                                     advance(history, head->version);
                                   });
    replica_.is_catching_up = false;
  } catch (const Error& error) {
    replica_.is_catching_up = false;
    if (error.code() != Code::kStreamReplaced) throw;
    fail(error.code(),
         "{} and its source have gone different ways: {}; copy to an empty place instead",
         replica_.stream().describe(), error.what());
  }
}

void VersionCopier::start_on_base(History& source, const BaseModel& model) {
  payloads_.copy_base(source, model);
  if (model.kind != BaseModel::Kind::kStream ||
      find_base_copy(source.stream().access(), model, source.cancel()))
    return;
  replica_.options().observer.note(
      fmt::format("this is a fork of {}, which the replica's readers need too: {}give it to them "
                  "as a seed, or detach the fork",
                  model.describe(),
                  model.name.empty() ? "" : "copy it beside the replica under the same name, "));
}

void VersionCopier::advance(History& source, uint64_t head) {
  while (next_version() <= head) {
    replica_.is_catching_up = true;
    const bool is_collected =
        next_version() < head && next_version() < replica_.source_floor(source.cancel());
    const std::optional<Error> obstacle = is_collected ? std::nullopt : copy_patches(source, head);
    if ((is_collected || obstacle) && !skip_to_full_copy(source, head, obstacle)) {
      show_ready(source);
      fail(obstacle && obstacle->code() != Code::kNotFound ? obstacle->code() : Code::kCorrupt,
           "version {} cannot be copied, and no later full copy can: {}", next_version(),
           obstacle ? obstacle->what() : "garbage collection has removed it");
    }
    // A new replica shows nothing until it has it all, or its followers would start on old weights.
    if (replica_.head()) show_ready(source);
  }
  show_ready(source);
}

// Copies a batch of versions in order. Returns the damage that ended it early, if any.
std::optional<Error> VersionCopier::copy_patches(History& source, uint64_t head) {
  constexpr uint64_t kMostVersions = 64;
  constexpr uint64_t kEnoughBytes = 64 * kMiB;
  const uint64_t first = next_version();
  const uint64_t last = std::min(head, first + kMostVersions - 1);
  source.prefetch(first, last);
  std::vector<PayloadCopier::Item> batch;
  std::optional<Error> obstacle;
  try {
    ManifestPtr before = last_ready();
    for (uint64_t version = first, bytes = 0; version <= last && bytes < kEnoughBytes; ++version) {
      const ManifestPtr manifest = source.manifest(version);
      if (before && (manifest->previous != before->hash || manifest->stream != before->stream))
        fail(Code::kCorrupt, "it does not follow from version {}", before->version);
      batch.push_back({manifest, VersionPayload::of_version(*manifest)});
      bytes += manifest->data.bytes;
      before = manifest;
    }
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    obstacle = error;
  }
  payloads_.copy(source, batch);
  for (const PayloadCopier::Item& item : batch) {
    if (item.damage) return item.damage;
    const uint64_t version = item.manifest->version;
    ready_.push_back({item.manifest, source.manifest_bytes(version), version});
  }
  return obstacle;
}

// Goes on from the first version after a gap that needs nothing before it, as a reader would.
bool VersionCopier::skip_to_full_copy(History& source, uint64_t head,
                                      const std::optional<Error>& obstacle) {
  const uint64_t first = next_version();
  const uint64_t floor = replica_.source_floor(source.cancel());
  for (uint64_t version = std::max(first, floor); version <= head; ++version) {
    try {
      const ManifestPtr manifest = source.manifest(version);
      if (!copy_full_copy(source, manifest)) continue;
      ready_.push_back({manifest, source.manifest_bytes(version), first, floor});
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      continue;
    }
    if (obstacle && first > floor) {
      replica_.options().observer.warn(
          fmt::format("going on from the full copy of version {}, since version {} cannot be "
                      "copied: {}",
                      version, first, obstacle->what()));
    }
    return true;
  }
  return false;
}

bool VersionCopier::copy_full_copy(History& source, const ManifestPtr& manifest) {
  if (!manifest->full()) {
    return manifest->may_have_anchor() && payloads_.copy_anchor(source, manifest) &&
           History(replica_.stream(), {}, source.cancel()).anchor(*manifest);
  }
  PayloadCopier::Item item{manifest, VersionPayload::of_version(*manifest)};
  payloads_.copy(source, {&item, 1});
  return !item.damage;
}

void VersionCopier::show_ready(const History& source) {
  if (ready_.empty()) return;
  const Cancel& cancel = source.cancel();
  Store& store = replica_.store();
  replica_.check_claim(cancel);
  for (; !ready_.empty(); ready_.pop_front()) {
    const Ready& next = ready_.front();
    const uint64_t version = next.manifest->version;
    if (next.floor > 0 && next.floor > read_number(store, keys::kFloor, cancel))
      store.put(keys::kFloor, number_bytes(next.floor), false, cancel);
    const bool replaced = replica_.put_manifest(version, next.bytes, cancel);
    show_skipped(source, next.first, version);
    replica_.set_head(next.manifest);
    replica_.count([&](CopyReport& report) {
      report.versions += version + 1 - next.first;
      report.repaired += replaced ? 1 : 0;
    });
  }
  if (const uint64_t head = replica_.head()->version; head > hint_) {
    store.put(keys::kLatest, number_bytes(head), true, cancel);
    hint_ = head;
  }
}

// These manifests have no data. They are written from the newest down, so that a reader who finds
// one also finds all later ones, and never takes it for the newest. Readers find nothing at all
// before version 0, so for a new replica only that one must be last.
void VersionCopier::show_skipped(const History& source, uint64_t first, uint64_t end) const {
  constexpr uint64_t kBatch = 256;
  const StreamAccess& access = source.stream().access();
  while (end > first) {
    const uint64_t count = std::clamp<uint64_t>(end - first - 1, 1, kBatch);
    History batch(source.stream(), {}, source.cancel());
    batch.prefetch(end - count, end - 1);
    parallel_for(count, access.workers(first == 0 ? access.transfers : 1),
                 [&](unsigned, size_t item) { replica_.copy_manifest(batch, end - 1 - item); });
    end -= count;
  }
}

}  // namespace pulse
