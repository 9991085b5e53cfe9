#pragma once

#include <atomic>

#include "sites/records.h"
#include "sites/trusted_keys.h"
#include "stream/retrying_store.h"

namespace pulse::sites {

// A name under open/, of a site that this one trusts. Nothing about it has been verified.
struct Arrival {
  uint64_t round = 0;
  std::string site;
  std::string message;  // Its id. Empty if the site has only said that it is coming.
};

// Where a round's result is, or else where it would go.
struct ResultSlot {
  std::optional<Signed<Result>> result;
  unsigned number = 0;
};

// Round 0's result, whoever signed it. It is empty if its place holds something else, or nothing.
struct FirstResult {
  std::optional<Signed<Result>> result;
  bool is_taken = false;
};

struct StoredAnchor : Signed<Anchor> {
  Signed<Result> after;
};

// The bytes of objects, without anchors.
struct Traffic {
  uint64_t sent = 0;
  uint64_t received = 0;
};

// A run's objects in its store. Every request waits out outages, and every record that is returned
// has been verified. Threads may share it.
class RunStore {
 public:
  enum class Shelf : uint8_t { kMoves, kMeans, kStates };

  // `segments` is the number of parts in a payload.
  RunStore(const StreamAccess& access, TrustedKeys& trusted, size_t segments, Observer observer);

  // From now on, a request throws once it has failed for this long.
  void allow_outages_of(Seconds patience);
  // Throws unless the store can choose one of two writers.
  void check_usable(const Cancel& cancel);
  [[nodiscard]] std::string describe() const { return store_.describe(); }
  [[nodiscard]] Traffic traffic() const { return {sent_, received_}; }

  void put(Shelf shelf, uint64_t round, const Payload& payload, const Parts& parts,
           const Cancel& cancel);
  // Throws kNotFound or kCorrupt.
  Parts get(Shelf shelf, uint64_t round, const Payload& payload, const Cancel& cancel);

  void announce(uint64_t round, const Cancel& cancel);
  void put(const Signed<Message>& message, const Cancel& cancel);
  std::vector<Arrival> arrivals(const Cancel& cancel);
  // Empty if it is gone, or is not that site's message for that round of the run.
  std::optional<Signed<Message>> get(const Arrival& arrival, const std::string& run,
                                     const Cancel& cancel);

  FirstResult first_result(const Cancel& cancel);
  // Throws kNotFound if it finds a result for a round that has been collected.
  ResultSlot result_after(const Signed<Result>& last, const Cancel& cancel);
  // Whether the store still holds exactly this result.
  bool holds(const Signed<Result>& result, const Cancel& cancel);
  // Whoever wins, `result_after` then says how the round ended.
  void offer(const Signed<Result>& result, unsigned slot, const Cancel& cancel);

  void put(const Signed<Anchor>& anchor, uint64_t round, const Cancel& cancel);
  // The oldest first. With an empty `run`, those of any.
  std::vector<StoredAnchor> anchors(const std::string& run, const Cancel& cancel);
  // Everything about earlier rounds may have been deleted.
  uint64_t oldest_kept_round(const std::string& run, const Cancel& cancel);
  // Throws kNotFound for such a round.
  void check_kept(const std::string& run, uint64_t round, const Cancel& cancel);

  // These delete what the round's result has replaced, and what the two newest anchors have.
  // The first result always stays.
  void collect_messages(uint64_t closed_round, const Cancel& cancel);
  void collect_history(const std::string& run, const Cancel& cancel);

 private:
  // Empty if the key is absent. Otherwise what `open` makes of its bytes, which is empty only if
  // repeated reads agree on them: a fault on the way must not pass for a stranger's object.
  template <typename Open>
  auto read_record(const std::string& key, const Cancel& cancel, const Open& open)
      -> std::optional<decltype(open(ByteView()))>;
  void put_record(const std::string& key, ByteView record, const Cancel& cancel);
  void remove_before(std::string_view prefix, uint64_t round, const Cancel& cancel);

  const StreamAccess access_;
  RetryingStore store_;
  TrustedKeys& trusted_;
  const size_t segments_;
  std::atomic<uint64_t> sent_ = 0;
  std::atomic<uint64_t> received_ = 0;
  std::mutex mutex_;
  std::map<std::string, StoredAnchor> known_anchors_;
};

}  // namespace pulse::sites
