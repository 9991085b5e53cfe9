#pragma once

#include "sites/exchange.h"
#include "sites/upkeep.h"

// This folder runs LoCo's rounds among sites that meet only in a store, and that come and go.
// docs/internals/loco.md has the protocol.
//
// Each site puts a signed message into the store. Any of them may merge those into the round's
// result, and a conditional create picks one. Results form a chain, which every site applies in
// order. Site follows that chain, exchange.h waits in one round and may close it, merge.h judges
// the messages, and upkeep.h writes anchors and collects. run_store.h knows the keys, and records.h
// the formats.
namespace pulse::sites {

// What became of a site's own message.
enum class Outcome : uint8_t {
  kMerged,
  kKept,       // It was late or unreadable, and its move is in the error buffer again.
  kDiverged,   // The weights are the shared ones, and the error buffer is empty.
  kDiscarded,  // So they are, since the site's own state proved to be out of date.
};

struct RoundReport {
  Outcome outcome = Outcome::kMerged;
  uint64_t sites = 0;  // Whose moves were merged.
  uint64_t entries = 0;
  uint64_t message_bytes = 0;
};

// What a checkpoint needs beside the replica's buffers.
struct SiteState {
  Bytes result;  // The last that was applied.
  std::string checksum;
  double unmerged_move = 0;
  Bytes message;  // One whose fate is not yet known, if any.
  Parts parts;
};

// One site, or one shard of it: each shard has a chain of its own. A round is
//
//   catch_up(newest_round()), send(round() + 1), finish()
//
// and a site with several shards takes the least of their newest rounds. The weights may be trained
// between any two calls, and the exchange goes on in the background from `send` to `finish`. Until
// then, the replica must only be read. Use a site from one thread at a time. After a throw, the
// same call may be made again.
class Site {
 public:
  // Makes no request. `replica` is rank 0 of 1, and must outlive the site.
  Site(LocoReplica& replica, SiteOptions options);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;
  ~Site() { stop_.cancel(); }

  // Finds the run, or begins one from the replica's state. `saved` is what `state` gave when the
  // replica's buffers were saved. Throws kInvalidArgument if the run has other terms, and
  // kWrongBase if `saved` is not of this run.
  void join(const std::optional<SiteState>& saved, const Cancel& cancel);
  // Asks the others to wait for this site in the next round, unless a run is under way without it.
  void announce(const Cancel& cancel);

  [[nodiscard]] uint64_t newest_round(const Cancel& cancel);
  // Takes the outer steps up to that round. The weights keep their distance from theta, unless
  // theta must come from an anchor.
  void catch_up(uint64_t round, const LiveModel& weights, const Cancel& cancel);
  // Sends the move, and sets the weights to theta. Returns false if they had diverged. It does
  // nothing if the site is already past `round`.
  bool send(uint64_t round, LocoContent content, const LiveModel& weights);
  // Waits for the result of the round that was sent to, and takes its step as `catch_up` does.
  RoundReport finish(const LiveModel& weights, const Cancel& cancel);
  void wait_for_upkeep(const Cancel& cancel) const { upkeep_.wait(cancel); }

  [[nodiscard]] uint64_t round() const { return last_ ? last_->round : 0; }
  [[nodiscard]] bool is_sending() const { return sending_.has_value(); }
  [[nodiscard]] Traffic traffic() const { return store_.traffic(); }
  // Valid after `catch_up`.
  [[nodiscard]] SiteState state() const;

 private:
  struct Run {
    Charter charter;
    Signed<Result> newest;  // The newest anchor's result, or else the first.
    std::optional<Signed<Result>> first;
  };

  std::optional<Run> find_run(const Cancel& cancel);
  void resume(const SiteState& saved, const Cancel& cancel);
  void follow(uint64_t round, const LiveModel& weights, const Cancel& cancel);
  Closed next_result(const Cancel& cancel);
  void apply(Closed closed, const LiveModel& weights);
  void report_on(const Result& result) const;
  bool restore(uint64_t from_round, uint64_t round, const LiveModel& weights, const Cancel& cancel);
  void restore_or_wait(uint64_t round, const LiveModel& weights, const Cancel& cancel);
  void restart(Outcome outcome, const LiveModel& weights);
  void start_exchange();

  LocoReplica& replica_;
  const SiteOptions options_;
  TrustedKeys trusted_;
  RunStore store_;
  Charter charter_;
  Signed<Result> newest_;  // That this site has seen.
  uint64_t joined_after_ = 0;
  uint64_t last_sent_to_ = 0;
  // The result that theta stands at, and the shared checksum. Empty if an anchor is needed.
  std::optional<Signed<Result>> last_;
  std::string checksum_;
  double unmerged_move_ = 0;

  std::optional<Exchange> sending_;
  std::optional<Task> exchanging_;
  std::optional<Closed> closed_;  // From that task.
  RoundReport report_;
  bool has_moved_ = false;  // Between the last message and the one before.
  bool is_late_ = false;
  Seconds resumed_at_{};  // When training last went on.
  Seconds training_time_{};

  Cancel stop_;
  Upkeep upkeep_;
  Pool pool_;
};

}  // namespace pulse::sites
