#pragma once

#include "sites/merge.h"
#include "sites/options.h"
#include "sites/run_store.h"

namespace pulse::sites {

// How a round ended, with all that a site needs to take its step.
struct Closed {
  Signed<Result> result;
  Parts mean;
  bool by_this_process = false;
};

// One site's wait in one round.
struct Exchange {
  Signed<Result> last;
  Delivery own;
  // Added to the deadline, for a site that sends long before the others can be expected.
  Seconds head_start{};
};

// Sends the message, and waits for the round's result. It closes the round itself if its turn
// comes. It only reads the replica, and may be run again after a throw.
//
// Throws kNotFound or kCorrupt if the round has ended and its result cannot be had, and
// kUnavailable once the timeout has passed.
Closed run_exchange(const Exchange& exchange, LocoReplica& replica, RunStore& store,
                    const TrustedKeys& trusted, const SiteOptions& options, const Cancel& cancel);

}  // namespace pulse::sites
