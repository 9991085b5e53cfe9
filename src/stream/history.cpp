#include "stream/history.h"

#include "base/parallel.h"

namespace pulse {

History::Entry& History::entry(uint64_t version) {
  const std::lock_guard lock(mutex_);
  return entries_[version];
}

void History::fetch(uint64_t version, Entry& entry, bool fresh) const {
  try {
    entry.bytes = store().get(keys::manifest(version), {kMaxRecordBytes, fresh}, cancel_);
  } catch (const Error& error) {
    if (error.code() != Code::kCorrupt) throw;
    entry.bytes = Bytes();  // Too large to read, but the version is taken.
  }
}

bool History::exists(uint64_t version) {
  if (version > kMaxVersion) return false;
  Entry& found = entry(version);
  if (!found.bytes) fetch(version, found, true);
  return found.bytes.has_value();
}

uint64_t History::last_existing(uint64_t present, uint64_t absent) {
  while (absent - present > 1) {
    const uint64_t middle = present + (absent - present) / 2;
    (exists(middle) ? present : absent) = middle;
  }
  return present;
}

std::optional<uint64_t> History::newest(std::optional<uint64_t> known, bool use_hint) {
  const std::optional<uint64_t> hint =
      use_hint || !known ? read_number(store(), keys::kLatest, cancel_) : std::nullopt;
  if (hint > known && exists(*hint)) known = hint;
  if (!known) {
    if (!exists(0)) return std::nullopt;
    known = 0;
  }
  const uint64_t start = *known;
  uint64_t present = start;
  for (uint64_t stride = 1;; stride *= 2) {
    if (!exists(start + stride)) return last_existing(present, start + stride);
    present = start + stride;
  }
}

void History::fail_no_stream() const {
  // A bucket may give one answer for a key that is absent and for one that is private.
  const bool is_folder = stream_.describe().starts_with('/');
  fail(Code::kNotFound, "there is no stream at {}: nothing has been published there{}",
       stream_.describe(), is_folder ? "" : ", or it may not be read");
}

ManifestPtr History::head() {
  const std::optional<uint64_t> version = newest();
  if (!version) fail_no_stream();
  return manifest(*version);
}

ManifestPtr History::manifest(uint64_t version) {
  Entry& found = entry(version);
  if (found.manifest) return found.manifest;
  if (found.damage) std::rethrow_exception(found.damage);
  const std::string subject = fmt::format("the manifest of version {}", version);
  try {
    Manifest read = with_retries(stream_.access(), cancel_, [&](bool again) {
      // A retry bypasses HTTP caches, which may hold a manifest of an earlier stream at this
      // address.
      if (again || !found.bytes) fetch(version, found, true);
      if (!found.bytes) fail(Code::kNotFound, "{} is missing", subject);
      return with_context(subject, [&] { return Manifest::decode(*found.bytes); });
    });
    check_signer(read.signer, trust_.keys, subject);
    if (!trust_.stream_id.empty() && read.stream != trust_.stream_id) {
      fail(Code::kUntrusted, "{} is of the stream with id {}, not {}", subject, read.stream,
           quote(trust_.stream_id));
    }
    if (read.version != version) {
      fail(Code::kCorrupt, "{} is really that of version {}", subject, read.version);
    }
    found.manifest = std::make_shared<const Manifest>(std::move(read));
  } catch (const Error& error) {
    if (is_unusable(error)) found.damage = std::current_exception();
    throw;
  }
  return found.manifest;
}

void History::prefetch(uint64_t first, uint64_t last) {
  if (first >= last || stream_.access().deferred) return;
  std::vector<uint64_t> unread;
  for (uint64_t version = first; version <= last; ++version) {
    if (!entry(version).bytes) unread.push_back(version);
  }
  parallel_for(unread.size(), stream_.access().transfers,
               [&](unsigned, size_t item) { exists(unread[item]); });
}

void History::read_ahead_up(uint64_t version, uint64_t first, uint64_t last) {
  constexpr uint64_t kBatch = 256;
  if ((version - first) % kBatch != 0) return;
  entries_.erase(entries_.begin(), entries_.lower_bound(version));
  prefetch(version, std::min(last, version + kBatch - 1));
}

void History::read_ahead_down(uint64_t version, uint64_t top, uint64_t singles,
                              const std::function<uint64_t()>& likely_end) {
  constexpr uint64_t kBatch = 32;
  if ((top - version) % kBatch != singles) return;
  prefetch(std::max(likely_end(), version - std::min(version, kBatch - 1)), version);
}

std::optional<Hash> History::stored_hash(uint64_t version) {
  if (!exists(version)) return std::nullopt;
  return sha256(*entry(version).bytes);
}

const Bytes& History::manifest_bytes(uint64_t version) {
  manifest(version);
  return *entry(version).bytes;
}

std::optional<uint64_t> History::find_step(uint64_t step, uint64_t newest) {
  for (uint64_t last = newest;;) {
    const uint64_t first = manifest(last)->run_start;
    if (manifest(last)->step == step) return last;
    if (manifest(last)->step > step && manifest(first)->step <= step) {
      uint64_t low = first;
      while (last - low > 1) {
        const uint64_t middle = low + (last - low) / 2;
        (manifest(middle)->step <= step ? low : last) = middle;
      }
      if (manifest(low)->step == step) return low;
    }
    if (first == 0) return std::nullopt;
    last = first - 1;
  }
}

std::optional<VersionRecord> History::read_record(const std::string& key,
                                                  VersionRecord::Kind kind) {
  return with_retries(stream_.access(), cancel_, [&](bool) -> std::optional<VersionRecord> {
    const std::optional<Bytes> bytes = store().get(key, {kMaxRecordBytes, true}, cancel_);
    if (!bytes) return std::nullopt;
    return with_context(key, [&] { return VersionRecord::decode(*bytes, kind); });
  });
}

std::optional<Payload> History::anchor(const Manifest& manifest) {
  const std::string key = keys::anchor(manifest.version);
  const std::optional<VersionRecord> record = read_record(key, VersionRecord::Kind::kAnchor);
  if (!record || !record->data) return std::nullopt;
  check_signer(record->signer, trust_.keys, key);
  if (!record->is_about(manifest)) fail(Code::kCorrupt, "{} belongs to another history", key);
  if (record->data->on_base && !manifest.base_model) {
    fail(Code::kCorrupt, "{} builds on a base, and the stream has none", key);
  }
  return record->data;
}

bool History::has_tombstone(uint64_t version) {
  const std::optional<VersionRecord> record =
      read_record(keys::anchor(version), VersionRecord::Kind::kAnchor);
  return record && !record->data;
}

std::optional<VersionRecord> History::pin(const std::string& name) {
  std::optional<VersionRecord> record = read_record(keys::pin(name), VersionRecord::Kind::kPin);
  if (!record) return std::nullopt;
  check_signer(record->signer, trust_.keys, "the pin " + quote(name));
  if (record->name != name) {
    fail(Code::kCorrupt, "the pin {} is a copy of {}", quote(name), quote(record->name));
  }
  return record;
}

}  // namespace pulse
