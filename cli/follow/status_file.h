#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "follow/status.h"

namespace pulse {

// Keeps a file at the follower's status. A thread writes it again every second, through long
// downloads too, so a file that has gone stale means a follower that has died.
class StatusFile {
 public:
  // Throws if the first write fails. Later failures are warnings.
  StatusFile(std::filesystem::path path, Observer observer);
  StatusFile(const StatusFile&) = delete;
  StatusFile& operator=(const StatusFile&) = delete;
  ~StatusFile();

  void write(const FollowerStatus& status);
  // Leaves the writing to the next beat.
  void stage(const FollowerStatus& status);

 private:
  void replace() const;
  void replace_or_warn();
  void beat();

  const std::filesystem::path path_;
  const Observer observer_;
  std::mutex mutex_;
  std::condition_variable closing_changed_;
  FollowerStatus status_;
  bool failing_ = false;
  bool closing_ = false;
  std::thread heart_;
};

}  // namespace pulse
