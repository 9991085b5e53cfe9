#include <array>
#include <set>

#include "monitor/follower_report.h"
#include "publish/lease.h"
#include "stream/replica_record.h"
#include "stream/upkeep/claims.h"
#include "stream/upkeep/pin.h"

namespace pulse {
namespace {

// Runs a part of the status that damage, or a store that cannot list, may rule out.
void if_available(const Observer& observer, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    if (error.code() == Code::kDenied) return;
    if (!is_unusable(error)) throw;
    observer.warn(error.what());
  }
}

void read_rates(History& history, const Manifest& head, StreamStatus& status) {
  constexpr uint64_t kRecent = 20;
  const uint64_t first = head.version - std::min(head.version, kRecent);
  history.prefetch(first, head.version);
  uint64_t patches = 0;
  uint64_t bytes = 0;
  double share = 0;
  for (uint64_t version = first + 1; version <= head.version; ++version) {
    const ManifestPtr manifest = history.manifest(version);
    if (manifest->full()) continue;
    ++patches;
    bytes += manifest->data.bytes;
    share += manifest->counts.share_changed();
  }
  if (patches > 0) {
    status.patch_bytes = bytes / patches;
    status.share_changed = share / static_cast<double>(patches);
  }
  if (first == head.version) return;
  const Seconds span = head.info().time - history.manifest(first)->info().time;
  status.interval = span / static_cast<double>(head.version - first);
}

// A manifest knows only of the anchors that were finished before its commit.
void read_newest_anchor(History& history, const Manifest& head, StreamStatus& status) {
  status.anchor_version = head.anchor.version;
  status.anchor_bytes = head.anchor.bytes;
  if (head.anchor_started <= head.anchor.version) return;
  if (const std::optional<Payload> data = history.anchor(*history.manifest(head.anchor_started))) {
    status.anchor_version = head.anchor_started;
    status.anchor_bytes = data->bytes;
  }
}

StreamStatus::Storage read_storage(History& history) {
  StreamStatus::Storage storage;
  std::set<uint64_t> recorded;
  std::set<uint64_t> with_anchor_data;
  for (const StoredObject& object : history.store().list("", history.cancel())) {
    storage.bytes += object.bytes;
    ++storage.objects;
    const std::string folder = object.key.substr(0, object.key.rfind('/'));
    const auto version = keys::version_in(object.key.substr(object.key.find('/') + 1));
    if (version && object.key.starts_with(keys::kAnchors)) recorded.insert(*version);
    if (version && folder.ends_with(keys::kAnchorSuffix)) with_anchor_data.insert(*version);
  }
  // Any other record is a full version's or a tombstone.
  for (const uint64_t version : recorded) {
    if (with_anchor_data.contains(version) || !history.has_tombstone(version)) ++storage.anchors;
  }
  return storage;
}

void read_writer(History& history, StreamStatus& status) {
  using Writer = StreamStatus::Writer;
  if (const auto record = ReplicaRecord::read(history.store(), history.cancel())) {
    status.is_replica = true;
    status.source_version = record->source_version;
    if (age_of(record->time) <= ReplicaRecord::kLifetime) status.writer = Writer::kCopier;
    return;
  }
  const std::optional<Lease::Sighting> lease = Lease::look(history.store(), history.cancel());
  if (lease && !lease->held) return;
  const bool is_renewed = lease && lease->renewed && age_of(*lease->renewed) <= Lease::kDuration;
  status.writer = is_renewed ? Writer::kTrainer : Writer::kUnknown;
}

std::optional<uint64_t> distance_of(const FollowerReport& follower, const StreamStatus& status) {
  if (!follower.version || follower.stream_id != status.newest.stream_id) return std::nullopt;
  const uint64_t version = *follower.version;
  // It may be ahead of a replica, or of the moment at which the newest version was read.
  if (follower.channel.empty()) return std::max(status.newest.version, version) - version;
  const auto pin = status.pins.find(follower.channel);
  if (pin == status.pins.end()) return std::nullopt;
  return std::max(pin->second, version) - std::min(pin->second, version);
}

}  // namespace

StreamStatus read_status(const Stream& stream, const StatusOptions& options, const Cancel& cancel) {
  const Observer& observer = options.observer;
  History history(stream, options.trust, cancel);
  const ManifestPtr head = history.head();
  StreamStatus status{head->info(), age_of(head->info().time)};
  if_available(observer, [&] { read_rates(history, *head, status); });
  if_available(observer, [&] { read_newest_anchor(history, *head, status); });
  status.oldest_kept = read_number(history.store(), keys::kFloor, cancel).value_or(0);
  if (options.storage) if_available(observer, [&] { status.storage = read_storage(history); });
  const auto warn = [&](const Error& error) { observer.warn(error.what()); };
  for (const auto& [version, names] : pin_names(history, head->stream, warn)) {
    for (const std::string& name : names) {
      if (!is_temporary_pin(name)) status.pins[name] = version;
    }
  }
  if_available(observer, [&] { read_writer(history, status); });
  const auto read_followers = [&](const Stream& place) {
    status.followers = read_reports(place, stream, head->stream, observer, cancel);
  };
  if (options.reports.empty()) {
    if_available(observer, [&] { read_followers(stream); });
  } else {
    with_context("the followers' reports",
                 [&] { read_followers(Stream(options.reports, stream.access().transfers)); });
  }
  for (FollowerReport& follower : status.followers) follower.behind = distance_of(follower, status);
  return status;
}

std::string_view writer_name(StreamStatus::Writer writer) {
  constexpr std::array<std::string_view, 4> kNames{"none", "trainer", "unknown", "copier"};
  return kNames.at(static_cast<size_t>(writer));
}

}  // namespace pulse
