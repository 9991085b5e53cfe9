#pragma once

#include <atomic>

#include "stream/retrying_store.h"

namespace pulse {

// Tells other publishers that this one is running, so that they keep off its stream. It only guards
// against accidents: the conditional create of a manifest still decides who wrote a version.
// No clocks are compared. The holder keeps rewriting one record, and a newcomer watches it.
class Lease {
 public:
  static constexpr Seconds kRenewalPeriod{5};
  static constexpr Seconds kDuration{30};

  // `access` has the store that `retrying` wraps. All the arguments outlive the lease.
  Lease(const StreamAccess& access, RetryingStore& retrying, const Observer& observer)
      : access_(access), retrying_(retrying), observer_(observer) {}

  // What one look at the record shows.
  struct Sighting {
    bool held = false;  // It was not released, and its process is not known to have exited.
    std::optional<UnixTime> renewed;  // On the holder's clock.
  };
  // Empty if the record is damaged.
  static std::optional<Sighting> look(Store& store, const Cancel& cancel);

  // Takes the lease, and renews it from then on. Unless `by_force`, it first waits for another's
  // lease to expire, and throws kFenced if that one is being renewed. Does nothing if this already
  // holds it.
  void acquire(const std::string& writer, bool by_force, const Cancel& cancel);
  // The writer whose expired lease this one replaced, or empty.
  [[nodiscard]] const std::string& expired_writer() const { return expired_writer_; }

  // A commit has shown that the stream is this writer's, whoever wrote the record last.
  void note_commit() { committed_ = true; }
  // Stops renewing, for a writer that has lost a commit to another. Releasing would let a third
  // writer start beside the winner. So the record is left to expire, and loses its machine id so
  // that this process's exit does not count as a release either.
  void abandon();
  // Lets the next publisher start at once, unless the store does not answer within `timeout`.
  void release(Seconds timeout);

 private:
  struct Record {
    std::string writer;
    std::string holder;   // A random name for one acquisition.
    std::string machine;  // Equal only for processes that can see each other's ids.
    uint64_t process = 0;
    uint64_t renewals = 0;
    uint64_t seconds = 0;  // How long it lasts unless renewed. 0 once it is released.
    uint64_t time_ms = 0;  // Only for `look`. 0 in a record that has none.

    bool operator==(const Record&) const = default;
  };

  // Empty if it cannot be decoded. An absent one reads as released.
  static std::optional<Record> read(Store& store, const Cancel& cancel);
  void write(Store& store, const Cancel& cancel) const;
  void wait_for_expiry(const Cancel& cancel);
  void renew(const Cancel& cancel);
  void stop_with(const std::function<void()>& last_change, Seconds timeout);

  const StreamAccess& access_;
  RetryingStore& retrying_;
  const Observer& observer_;
  Record own_;
  std::string expired_writer_;
  std::atomic<bool> committed_ = false;  // Whether there was a commit since the last renewal.
  std::optional<Record> rival_;          // Another writer's record, as the last renewal found it.
  unsigned rival_sightings_ = 0;         // How many renewals in a row found it unchanged.
  std::shared_ptr<void> renewal_;
};

}  // namespace pulse
