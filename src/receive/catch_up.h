#pragma once

#include "holder/holder.h"
#include "pulse/subscriber.h"
#include "stream/history.h"

// This folder is the reading side of a stream. `catch_up` brings a holder to a version: it plans a
// route, downloads, decodes and verifies. Puller uses it for a folder, and Subscriber for a running
// engine, to which it hands each version as an Update. verify.cpp checks a whole stream.
// A route may start from a seed (seed_match.h), or from the stream's base model (base_search.h).
namespace pulse {

struct CatchUpOptions {
  DownloadOptions download;
  RunOptions run;
  fs::path seed;  // As seed.h describes it. It is used if the holder has nothing of use.
  unsigned forks_followed = 0;  // How many forks lie between the reader's stream and this one.
};
constexpr unsigned kMostForks = 8;

// A version that is staged and verified. It owns the base and the download that `staged` may still
// read.
struct CaughtUp {
  Arrival arrival;
  // It started from CatchUpOptions::seed. `arrival.from_seed` also covers a holder's own weights
  // that were matched by their digest.
  bool from_named_seed = false;
  std::shared_ptr<const Weights> base;
  std::unique_ptr<Download> download;
  std::unique_ptr<Staged> staged;
};

// Stages `version` in the holder by the cheapest route. If that meets damage, it takes the next
// cheapest. The caller commits.
CaughtUp catch_up(Holder& holder, History& history, const ManifestPtr& version,
                  const CatchUpOptions& options);

struct OpenVersion {
  std::shared_ptr<const Weights> weights;
  uint64_t downloaded_bytes = 0;
};

// A version's weights, which are decoded from its downloaded objects as they are read. They are
// verified first, unless the download is on demand. With `only`, no other tensor may be read.
OpenVersion open_version(History& history, const ManifestPtr& version, CatchUpOptions options,
                         const std::optional<TensorNames>& only = {});

// The headers and side files of a version, from indexes alone. If `known` has the position and
// layout of an earlier version, that may save reading an anchor's index.
LayoutPtr fetch_layout(History& history, const Manifest& version, const Holding& known);

// The time from the writer's commit to now.
Seconds lag_of(const VersionInfo& info);

}  // namespace pulse
