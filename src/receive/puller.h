#pragma once

#include "holder/folder_holder.h"
#include "monitor/follower_monitor.h"
#include "stream/retrier.h"
#include "stream/watcher.h"

namespace pulse {

struct Puller::Impl {
  Impl(const Stream& stream, fs::path path, ReaderOptions options)
      : path_(std::move(path)),
        retrier_(stream, options.observer),
        monitor_(stream, options, path_.string()),
        watcher_(std::move(options)) {}

  // As Puller::pull. It throws kTimeout if an outage outlasts the deadline.
  std::optional<Arrival> pull(const Selector& selector, const Deadline& deadline,
                              const Cancel& cancel);
  // One try, for a caller that has a loop of its own.
  std::optional<Arrival> try_pull(const Selector& selector, const Deadline& deadline,
                                  const Cancel& cancel);
  // One try, through a TimedStream or a PatientStream that the caller has made of the stream.
  std::optional<Arrival> pull_through(const Stream& stream, const Selector& selector,
                                      const Cancel& cancel);
  std::optional<Arrival> recall(const Cancel& cancel);

  [[nodiscard]] const Watcher& watcher() const { return watcher_; }

 private:
  void open();
  Arrival move_to(History& history, const ManifestPtr& target);

  fs::path path_;
  Retrier retrier_;
  FollowerMonitor monitor_;
  Watcher watcher_;
  std::unique_ptr<TargetFolder> folder_;
  std::shared_ptr<FetchedObjects> fetched_;  // Objects that failed tries have already downloaded.
  std::optional<Position> held_;
  bool checked_ = false;  // This process has read every byte of the folder.
};

}  // namespace pulse
