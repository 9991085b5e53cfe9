#pragma once

#include "base/fork_guard.h"
#include "pulse/subscriber.h"

namespace pulse {

// Keeps a follower's report and its metrics, as ReaderOptions::reporting asks. If that names no
// place, it does nothing. Any thread may call it, and no call waits for a store.
class FollowerMonitor {
 public:
  // For a follower that cannot call `serves`. It gives the number of a version that was `received`.
  using ServedVersion = std::function<std::optional<uint64_t>()>;

  // `job` tells this follower from others on the host, and is the same after a restart: its folder,
  // say. Without one, the default name has the process's id.
  FollowerMonitor(const Stream& stream, const ReaderOptions& options, const std::string& job,
                  ServedVersion served = {});
  FollowerMonitor(const FollowerMonitor&) = delete;
  FollowerMonitor& operator=(const FollowerMonitor&) = delete;
  // Reports that the follower has stopped, or failed if its last try did.
  ~FollowerMonitor();

  // Says which pin it follows, or with "" that it follows the newest version.
  void follows(const std::string& channel);
  // A try has succeeded, with or without a new version.
  void checked(std::optional<uint64_t> newest_version);
  void failed(const Error& error);
  void failed(std::string_view code, const std::string& message);
  void received(const Arrival& arrival);
  // Empty while the follower has no whole version to serve.
  void serves(const std::optional<VersionInfo>& version);

 private:
  struct Impl;

  std::shared_ptr<Impl> impl_;
  ForkGuard fork_;
};

}  // namespace pulse
