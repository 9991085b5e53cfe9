#include "fleet/replica.h"

namespace pulse {
namespace {

ManifestPtr manifest_if_sound(History& history, uint64_t version) {
  try {
    return history.manifest(version);
  } catch (const Error& error) {
    // A newer format is no damage, and must not be written over.
    if (!is_unusable(error) || error.code() == Code::kUnsupported) throw;
    return nullptr;
  }
}

// The first key that neither `pulse doctor`, a follower's report nor an idle publisher has left.
std::optional<std::string> first_foreign_key(Store& store, const Cancel& cancel) {
  for (const StoredObject& object : store.list("", cancel)) {
    const std::string top = object.key.substr(0, object.key.find('/'));
    if (top != "probe" && top != "doctor" && top != "followers" && top != "lease")
      return object.key;
  }
  return std::nullopt;
}

}  // namespace

Replica::Replica(const Stream& source, const Stream& stream, const CopyOptions& options)
    : source_(source), stream_(stream), options_(options) {
  require_writable(store(), "copy to");
  if (is_place_of(source, stream.describe()))
    fail(Code::kInvalidArgument, "{} cannot be a replica of itself", stream.describe());
  if (stream.describe().starts_with(source.describe() + "/"))
    fail(Code::kInvalidArgument, "{} lies inside its source; copy to a place beside it",
         stream.describe());
  for (const std::string& name : options.pins) keys::check_name(name, "a pin");
}

void Replica::open(const Cancel& cancel) {
  std::set<uint64_t> versions;
  for (const StoredObject& object : store().list(std::string(keys::kManifests), cancel)) {
    if (const auto version = keys::version_in(object.key.substr(keys::kManifests.size())))
      versions.insert(*version);
  }
  const std::optional<std::string> foreign =
      versions.empty() ? first_foreign_key(store(), cancel) : std::nullopt;
  // After the listings, since another copier writes the record before anything else.
  const std::optional<ReplicaRecord> stored = ReplicaRecord::read(store(), cancel);
  if (!stored && !versions.empty() && !options_.takeover) {
    fail(Code::kInvalidArgument,
         "{} holds a stream that is not a replica; check the order of the two places, or, if it is "
         "the same stream, make it a replica with takeover",
         stream_.describe());
  }
  if (!stored && foreign) {
    fail(Code::kInvalidArgument,
         "{} holds other things, such as {}; name a new folder or prefix for the replica itself",
         stream_.describe(), quote(*foreign));
  }
  ReplicaRecord record = stored.value_or(ReplicaRecord());
  History history(stream_, {}, cancel);
  if (const ManifestPtr last =
          versions.empty() ? nullptr : manifest_if_sound(history, *versions.rbegin())) {
    record.stream = last->stream;
  }
  // A copy that was stopped may have left later manifests, with a gap before them.
  uint64_t count = 0;
  while (versions.contains(count)) ++count;
  ManifestPtr head;
  while (count > 0 && !head) head = manifest_if_sound(history, --count);
  const std::lock_guard lock(mutex_);
  record_ = std::move(record);
  head_ = std::move(head);
}

ManifestPtr Replica::head() const {
  const std::lock_guard lock(mutex_);
  return head_;
}

void Replica::set_head(ManifestPtr head) {
  const std::lock_guard lock(mutex_);
  report_.lag = age_of(head->info().time);
  head_ = std::move(head);
}

void Replica::claim(const ManifestPtr& source_head, const Cancel& cancel) {
  std::unique_lock lock(mutex_);
  const std::string id = source_head ? source_head->stream : record_.stream;
  if (!record_.stream.empty() && record_.stream != id) {
    fail(Code::kStreamReplaced, "the source has the id {}, and the replica {}", id,
         quote(record_.stream));
  }
  if (source_head) record_.source_version = source_head->version;
  // With no source, only an empty place may be marked: nothing shows that a stream there is its
  // copy.
  if (is_claimed_ ? record_.stream == id : !source_head && !id.empty()) return;
  record_.stream = id;
  const bool was_claimed = is_claimed_;
  lock.unlock();
  if (was_claimed) check_claim(cancel);
  write_record(cancel);
  lock.lock();
  is_claimed_ = true;
}

void Replica::check_claim(const Cancel& cancel) const {
  if (store().size(keys::kReplica, cancel)) return;
  fail(Code::kFenced, "{} is no longer a replica: a trainer has taken it over, or it was deleted",
       stream_.describe());
}

void Replica::renew_claim(const Cancel& cancel) {
  if (const std::lock_guard lock(mutex_); !is_claimed_) return;
  check_claim(cancel);
  write_record(cancel);
}

// A replica of a replica passes on that one's renewals, so it goes stale with it. The request also
// keeps the record from being renewed while the source cannot be reached.
void Replica::write_record(const Cancel& cancel) {
  const std::optional<ReplicaRecord> upstream =
      ReplicaRecord::read(*source_.access().store, cancel);
  std::unique_lock lock(mutex_);
  record_.renewals = upstream ? upstream->renewals : record_.renewals + 1;
  ReplicaRecord record = record_;
  lock.unlock();
  record.time = upstream ? upstream->time : unix_now();
  record.write(store(), cancel);
}

Metadata Replica::carried_pins() const {
  const std::lock_guard lock(mutex_);
  return record_.carried_pins;
}

void Replica::set_carried_pin(const std::string& name, const std::string& hash) {
  const std::lock_guard lock(mutex_);
  record_.carried_pins[name] = hash;
  if (hash.empty()) record_.carried_pins.erase(name);
}

bool Replica::put_manifest(uint64_t version, ByteView bytes, const Cancel& cancel) const {
  const std::string key = keys::manifest(version);
  if (store().create(key, bytes, cancel)) return false;
  History history(stream_, {}, cancel);
  if (history.stored_hash(version) == sha256(bytes)) return false;
  if (const ManifestPtr standing = manifest_if_sound(history, version)) {
    if (standing->hash == sha256(bytes) || !has_checksum(bytes)) return false;
    fail(Code::kStreamReplaced, "the replica has a version {} of its own", version);
  }
  store().put(key, bytes, false, cancel);
  return true;
}

bool Replica::copy_manifest(History& source, uint64_t version) const {
  const Cancel& cancel = source.cancel();
  if (const ManifestPtr manifest = manifest_if_sound(source, version)) {
    if (const std::lock_guard lock(mutex_); manifest->stream != record_.stream)
      fail(Code::kStreamReplaced, "the source's version {} is of another stream", version);
    return put_manifest(version, source.manifest_bytes(version), cancel);
  }
  const std::optional<Bytes> bytes =
      source.store().get(keys::manifest(version), {kMaxRecordBytes, true}, cancel);
  if (bytes) put_manifest(version, *bytes, cancel);
  return false;
}

uint64_t Replica::source_floor(const Cancel& cancel) const {
  const auto read = [&] {
    return read_number(*source_.access().store, keys::kFloor, cancel).value_or(0);
  };
  // It has no checksum, and too high a number would cost the replica versions.
  const uint64_t first = read();
  return first == 0 ? 0 : std::min(first, read());
}

void Replica::count(const std::function<void(CopyReport&)>& add) {
  const std::lock_guard lock(mutex_);
  add(report_);
}

CopyReport Replica::take_report() {
  const std::lock_guard lock(mutex_);
  if (head_) report_.newest = head_->info();
  return std::exchange(report_, {});
}

void Replica::note_problem(const std::string& problem) {
  if (const std::lock_guard lock(mutex_); !problems_.insert(problem).second) return;
  options_.observer.warn(problem);
}

std::set<std::string> Replica::problems() const {
  const std::lock_guard lock(mutex_);
  return problems_;
}

std::optional<StoredRecord> StoredRecord::read(const Stream& stream, const std::string& key,
                                               VersionRecord::Kind kind, const Cancel& cancel) {
  return with_retries(stream.access(), cancel, [&](bool) -> std::optional<StoredRecord> {
    const std::optional<Bytes> found =
        stream.access().store->get(key, {kMaxRecordBytes, true}, cancel);
    if (!found) return std::nullopt;
    return StoredRecord{with_context(key, [&] { return VersionRecord::decode(*found, kind); }),
                        *found};
  });
}

std::optional<StoredRecord> StoredRecord::read_if_sound(const Stream& stream,
                                                        const std::string& key,
                                                        VersionRecord::Kind kind,
                                                        const Cancel& cancel) {
  try {
    return read(stream, key, kind, cancel);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    return std::nullopt;
  }
}

}  // namespace pulse
