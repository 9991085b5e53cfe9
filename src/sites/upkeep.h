#pragma once

#include "base/pool.h"
#include "loco/replica.h"
#include "sites/options.h"
#include "sites/run_store.h"

namespace pulse::sites {

// What the closer of a round does afterwards, in the background. A failure is only a warning, since
// a later closer does the same.
class Upkeep {
 public:
  Upkeep(RunStore& store, const SiteOptions& options)
      : store_(store), options_(options), pool_(options.access.workers(2)) {}
  Upkeep(const Upkeep&) = delete;
  Upkeep& operator=(const Upkeep&) = delete;
  ~Upkeep() { stop_.cancel(); }

  // `replica` has just taken the result's step, and has this shared checksum. If an anchor is due,
  // its state is copied before this returns.
  void start(const Signed<Result>& result, const LocoReplica& replica, const std::string& checksum,
             const Charter& charter);
  void wait(const Cancel& cancel) const;

 private:
  Task submit(std::string what, std::function<void()> job);

  RunStore& store_;
  const SiteOptions& options_;
  Cancel stop_;
  Task collecting_;
  Task anchoring_;
  Pool pool_;
};

}  // namespace pulse::sites
