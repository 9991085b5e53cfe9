#pragma once

#include <deque>

#include "fleet/payload_copier.h"
#include "stream/watcher.h"

namespace pulse {

// Brings a replica's newest version up to its source's. For one thread at a time.
class VersionCopier {
 public:
  explicit VersionCopier(Replica& replica);

  // One try, through the source or a wrapper of it. It keeps its progress if it throws. Throws
  // Watcher::Absent if the source has no stream, or is itself a replica that is further behind.
  void catch_up(const Stream& source, const Cancel& cancel);
  [[nodiscard]] std::optional<uint64_t> source_version() const { return watcher_.newest_seen(); }

 private:
  // A version whose data is in the replica.
  struct Ready {
    ManifestPtr manifest;
    Bytes bytes;
    // If this is before the version, the source could not give the data of those in between.
    uint64_t first = 0;
    uint64_t floor = 0;
  };

  [[nodiscard]] ManifestPtr last_ready() const;
  [[nodiscard]] uint64_t next_version() const;
  void start_on_base(History& source, const BaseModel& model);
  void advance(History& source, uint64_t head);
  std::optional<Error> copy_patches(History& source, uint64_t head);
  bool skip_to_full_copy(History& source, uint64_t head, const std::optional<Error>& obstacle);
  bool copy_full_copy(History& source, const ManifestPtr& manifest);
  void show_ready(const History& source);
  void show_skipped(const History& source, uint64_t first, uint64_t end) const;

  Replica& replica_;
  Watcher watcher_;
  PayloadCopier payloads_;
  std::deque<Ready> ready_;
  std::optional<uint64_t> hint_;  // The replica's `latest`.
  bool is_open_ = false;
};

}  // namespace pulse
