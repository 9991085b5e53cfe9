#pragma once

#include "holder/holder.h"
#include "pulse/subscriber.h"
#include "stream/history.h"

// This folder brings holders to versions of a stream, for pullers, subscribers and audits.
namespace pulse {

struct CatchUpOptions {
  DownloadOptions download;
  RunOptions run;
  fs::path seed;  // A checkpoint to start from, if the holder has nothing of use.
};

// A version that is staged and verified, with all that it reads from.
struct CaughtUp {
  Arrival arrival;
  bool from_named_seed = false;  // As against weights of the holder's own that were recognised.
  std::shared_ptr<const Weights> base;
  std::unique_ptr<Download> download;
  std::unique_ptr<Staged> staged;
};

// Takes the cheapest route to `version`, and after a fault the next. The caller commits.
CaughtUp catch_up(Holder& holder, History& history, const ManifestPtr& version,
                  const CatchUpOptions& options);

// From the writer's commit to now.
Seconds lag_of(const VersionInfo& info);

}  // namespace pulse
