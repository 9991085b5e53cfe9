#pragma once

#include "follow/follow.h"
#include "follow/status_file.h"
#include "monitor/follower_monitor.h"

namespace pulse {

// Carries out the two steps of a delivery, the pull and the command, and keeps the status file up
// to date. The caller decides when to take each step.
class FolderUpdater {
 public:
  FolderUpdater(Stream stream, const std::filesystem::path& folder, DeliveryOptions options,
                Cancel cancel);

  // One try. `through` is the constructor's stream, wrapped in the caller's time limits.
  void pull(const Stream& through);
  // For when the store cannot be read: treats the version already in the folder as just pulled, if
  // it is intact and the selector allows it.
  void adopt_folder();
  // Whether the folder holds a version for which the command has yet to succeed.
  [[nodiscard]] bool pending() const { return pending_.has_value(); }
  // Runs the command for the pending version.
  Delivery finish_delivery();

  void record_retry(const Error& error);
  // Runs `work`, and records in the status whether it finished, was stopped or failed.
  void run_and_record(const std::function<void()>& work);

  [[nodiscard]] const FollowerStatus& status() const { return status_; }

 private:
  void run_command(const VersionInfo& info);
  void record_failure(FollowerStatus::State state, Code code, const std::string& message);
  void write_status();

  const Stream stream_;
  const std::filesystem::path folder_;
  const DeliveryOptions options_;
  const Cancel cancel_;
  FollowerStatus status_;
  std::optional<StatusFile> status_file_;
  std::optional<FollowerMonitor> monitor_;
  std::optional<Puller> puller_;
  std::optional<Arrival> pending_;
};

}  // namespace pulse
