#pragma once

#include <mutex>

#include "base/pool.h"
#include "stream/replica_record.h"

namespace pulse {

// Keeps track of which of a stream's places work. Threads share one.
class PlaceHealth {
 public:
  // From best to worst. A stale place is a replica whose copier has stopped, or an original that
  // another place has overtaken.
  enum class Health : uint8_t { kUnknown, kLive, kStale, kEmpty, kDown };

  PlaceHealth() = default;
  PlaceHealth(const PlaceHealth&) = delete;
  PlaceHealth& operator=(const PlaceHealth&) = delete;
  ~PlaceHealth() { stop_.cancel(); }

  // Gives the places, in order of preference. Only the first call has an effect.
  void watch(const std::vector<Stream>& streams);

  // Makes a request to a place, and gives it up if the place is silent.
  void ask(size_t number, const Cancel& cancel, const std::function<void(Store&)>& request);
  // Waits for a check if the place has had none.
  Health of(size_t number, const Cancel& cancel);
  // The places from best to worst. Those after the first live one are not checked, so that a
  // distant fallback gets no requests. The observer is warned if the best has changed.
  std::vector<size_t> ranked(bool stale_will_do, const Cancel& cancel, const Observer& observer);
  // Whether the two are known to hold different streams, as after one was recreated. Waits for a
  // check if either has had none.
  bool differ(size_t number, size_t other, const Cancel& cancel);
  // Says that the place lacks a manifest which another has. Its next check takes that into account.
  void note_lacking(size_t number, const std::string& key);

 private:
  struct Place {
    Stream stream;
    Health health = Health::kUnknown;
    std::string cause;      // Why it is not live.
    unsigned silences = 0;  // In a row.
    Seconds checked{};
    std::string id;                    // Of its stream. Empty if that is not known.
    std::string lacking;               // From `note_lacking`.
    std::optional<uint64_t> renewals;  // From its ReplicaRecord.
    Seconds renewed{};                 // When that last changed, on this machine's timer.
    Task checking;

    [[nodiscard]] Seconds now() const { return stream.access().timer->now(); }
  };

  Health known(size_t number);
  void set(Place& place, Health health, std::string cause);
  void ask_within_limit(Place& place, const std::function<void(Store&)>& request);
  Seconds time_since_renewal(Place& place, const ReplicaRecord& record);
  void check(size_t number, const Cancel& cancel);
  void check_again_if_due(size_t number, const Cancel& cancel);

  std::mutex mutex_;
  std::vector<Place> places_;
  size_t best_ = 0;
  Cancel stop_;
  std::optional<Pool> pool_;
};

}  // namespace pulse
