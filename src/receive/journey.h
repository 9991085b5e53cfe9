#pragma once

#include "pulse/subscriber.h"
#include "stream/router.h"

namespace pulse {

// Weights that a reader has, and the version that they are taken to be.
struct Holding {
  Position position;
  LayoutPtr layout;                  // The version's, whatever files the weights are in.
  const Weights* weights = nullptr;  // Null for a reader that cannot see them.
  bool is_seed = false;
};

// One reader's way to one version: the cheapest route, and on a fault the next.
class Journey {
 public:
  // Decodes the download, and throws unless it is the target. It leaves the holding whole, or else
  // calls `drop_holding` first.
  using Attempt = std::function<void(Download&)>;

  Journey(History& history, ManifestPtr target, DownloadOptions download, RunOptions run);

  [[nodiscard]] const Manifest& target() const { return *target_; }
  [[nodiscard]] const RunOptions& run() const { return run_; }
  [[nodiscard]] const std::optional<Holding>& holding() const { return holding_; }
  void hold(Holding holding) { holding_ = std::move(holding); }
  void drop_holding() { holding_.reset(); }

  // Holds `seed` if it has the weights of the target or of a version that leads to it more cheaply
  // than an anchor does. Returns whether it had.
  bool try_seed(const Weights& seed);
  // The same for a seed that the user named, who is warned if it is of no use.
  void use_seed(const Weights& seed, const fs::path& path);
  // The headers and side files of a version, from indexes alone.
  LayoutPtr layout_of(const Manifest& manifest);

  // Returns the download that the attempt accepted.
  std::unique_ptr<Download> travel(const Attempt& attempt);
  // Throws kCorrupt unless the weights, which have these CRCs, are the target's.
  void check_arrival(const Weights& weights, std::span<const uint64_t> crcs,
                     const RunOptions& run) const;

  // Complete once `travel` has returned.
  [[nodiscard]] const Arrival& arrival() const { return arrival_; }
  [[nodiscard]] bool found_holding_damaged() const { return arrival_.repaired; }

 private:
  ManifestPtr find_version_with(const Hash& digest);
  bool holding_is_damaged();
  void recover(const Route& route, std::span<const Leg> legs, const Error& error);

  History& history_;
  ManifestPtr target_;
  DownloadOptions download_;
  RunOptions run_;
  Router router_;
  std::optional<Holding> holding_;
  unsigned wrong_results_ = 0;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  Arrival arrival_;
};

// From the writer's commit to now.
Seconds lag_of(const VersionInfo& info);

}  // namespace pulse
