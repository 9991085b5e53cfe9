#pragma once

#include <mutex>

#include "stream/access.h"
#include "stream/records.h"

namespace pulse {

// Reads a stream's records for one operation. It caches the manifests, so make a new one to see
// later changes.
class History {
 public:
  History(Stream stream, Trust trust, Cancel cancel)
      : stream_(std::move(stream)), trust_(std::move(trust)), cancel_(std::move(cancel)) {}

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] Store& store() const { return *stream_.access().store; }
  [[nodiscard]] const Cancel& cancel() const { return cancel_; }

  // Makes at most one request, which bypasses HTTP caches.
  bool exists(uint64_t version);
  // The newest version. The search starts from `known`, which is taken to exist. If that is still
  // the newest and `use_hint` is off, it costs one request.
  std::optional<uint64_t> newest(std::optional<uint64_t> known = {}, bool use_hint = true);
  // The newest manifest. Throws kNotFound if there is no stream.
  ManifestPtr head();

  // Retries what is absent or damaged, and checks that it is trusted.
  ManifestPtr manifest(uint64_t version);
  // Reads manifests in parallel. It does not throw for a damaged one, but `manifest` later does.
  void prefetch(uint64_t first, uint64_t last);
  // Call this for each `version` of a walk up from `first` to `last`. It prefetches manifests in
  // batches, and frees those that the walk has passed.
  void read_ahead_up(uint64_t version, uint64_t first, uint64_t last);
  // The same for a walk down from `top`, except that it frees nothing. Many such walks are short,
  // so the first `singles` versions are not prefetched. A batch goes no lower than `likely_end()`.
  void read_ahead_down(uint64_t version, uint64_t top, uint64_t singles,
                       const std::function<uint64_t()>& likely_end);
  // The hash of a manifest's stored bytes, even if they are damaged. Empty if they are absent.
  std::optional<Hash> stored_hash(uint64_t version);
  // The bytes that `manifest` has decoded. It throws as that does.
  const Bytes& manifest_bytes(uint64_t version);

  // The newest version, up to `newest`, with this step.
  std::optional<uint64_t> find_step(uint64_t step, uint64_t newest);

  // The full copy that the version's anchor record names. Empty if there is no record, or the
  // record is a tombstone: one that garbage collection wrote to say that there will be no anchor.
  std::optional<Payload> anchor(const Manifest& manifest);
  bool has_tombstone(uint64_t version);
  std::optional<VersionRecord> pin(const std::string& name);

  [[noreturn]] void fail_no_stream() const;

 private:
  struct Entry {
    std::optional<Bytes> bytes;
    ManifestPtr manifest;
    std::exception_ptr damage;
  };

  Entry& entry(uint64_t version);
  void fetch(uint64_t version, Entry& entry, bool fresh) const;
  std::optional<VersionRecord> read_record(const std::string& key, VersionRecord::Kind kind);
  uint64_t last_existing(uint64_t present, uint64_t absent);

  Stream stream_;
  Trust trust_;
  Cancel cancel_;
  std::mutex mutex_;
  std::map<uint64_t, Entry> entries_;
};

// Whether an error means that one record or object cannot be used, while the store itself works.
inline bool is_unusable(const Error& error) {
  return is_damage(error) || error.code() == Code::kUntrusted;
}

}  // namespace pulse
