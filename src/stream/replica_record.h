#pragma once

#include "stream/history.h"
#include "stream/times.h"

namespace pulse {

// Marks a stream as a replica, which may be behind the original. Its copier rewrites it for as long
// as it can read the original, so a record that stops changing means a replica that has stopped.
struct ReplicaRecord {
  static constexpr Seconds kRenewalPeriod{5};
  static constexpr Seconds kLifetime{30};

  std::string stream;  // The id. Empty until the original has a version.
  UnixTime time;       // Of the write, on the copier's clock.
  uint64_t renewals = 0;
  std::optional<uint64_t> source_version;  // The newest that the copier has seen.
  Metadata carried_pins;  // For each pin that came from the original, a hash of its bytes.

  // Empty if the stream is no replica. A damaged record reads as a blank one.
  static std::optional<ReplicaRecord> read(Store& store, const Cancel& cancel);
  void write(Store& store, const Cancel& cancel) const;
};

// Whether the stream is read from a replica or from several places, and so may lack versions and
// pins that a reader has seen elsewhere.
bool may_be_behind(const History& history);

// Whether `pin` is known to have been set after `other`, a pin of the same name. A forged pin must
// not outrank a signed one, so the signers must agree.
inline bool is_later_pin(const VersionRecord& pin, const VersionRecord& other) {
  return pin.stream == other.stream && pin.signer == other.signer && other.time &&
         pin.time > other.time;
}

// For a publisher. Throws kFenced if the stream is a replica. With `takeover` it makes the stream
// an original instead, which stops its copier.
void require_original(Store& store, bool takeover, const Cancel& cancel);

}  // namespace pulse
