#include "follow/folder_updater.h"

#include <algorithm>

#include "base/fail.h"
#include "base/file.h"
#include "base/shell_command.h"
#include "receive/puller.h"

namespace pulse {
namespace {

// With no trailing slash. Links are not resolved, because a pull may replace the link.
fs::path absolute_name(const fs::path& path) {
  fs::path name;
  for (const fs::path& part : fs::absolute(path)) {
    if (!part.empty() && part != ".") name /= part;
  }
  return name;
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  std::error_code unreadable;  // Ignored: opening the path gives a better message.
  const fs::path inner = fs::weakly_canonical(absolute_name(file), unreadable);
  const fs::path outer = fs::weakly_canonical(folder, unreadable);
  return !outer.empty() &&
         std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

}  // namespace

FolderUpdater::FolderUpdater(Stream stream, const fs::path& folder, DeliveryOptions options,
                             Cancel cancel)
    : stream_(std::move(stream)),
      folder_(absolute_name(folder)),
      options_(std::move(options)),
      cancel_(std::move(cancel)) {
  monitor_.emplace(stream_, options_.reader, folder_.string());
  monitor_->follows(options_.selector.pin.value_or(""));
  if (options_.status_file.empty()) return;
  if (is_inside(options_.status_file, folder_)) {
    fail(Code::kInvalidArgument,
         "the status file {} is inside the pulled folder, which each version replaces; put it "
         "elsewhere",
         quote(options_.status_file.string()));
  }
  status_file_.emplace(absolute_name(options_.status_file), options_.reader.observer);
}

void FolderUpdater::pull(const Stream& through) {
  if (!puller_) {
    // A version counts as served only once the command has succeeded, so the puller does not
    // report.
    ReaderOptions unreported = options_.reader;
    unreported.reporting = {};
    puller_.emplace(stream_, folder_, unreported);
  }
  std::optional<Arrival> arrival;
  try {
    arrival = puller_->impl().pull_through(through, options_.selector, cancel_);
  } catch (const Error&) {
    status_.newest_version = puller_->newest_version();
    throw;
  }
  status_.newest_version = puller_->newest_version();
  status_.checked = std::chrono::system_clock::now();
  if (!pending_) monitor_->checked(status_.newest_version);
  if (arrival) {
    monitor_->received(*arrival);
    status_.folder_version = arrival->info.version;
    pending_ = std::move(arrival);
    write_status();
  } else if (!pending_ && status_.failures > 0) {
    status_.failures = 0;
    status_.state = FollowerStatus::State::kFollowing;
    write_status();
  } else if (status_file_) {
    status_file_->write_later(status_);
  }
}

void FolderUpdater::adopt_folder() {
  const Selector& selector = options_.selector;
  std::optional<Arrival> found =
      selector.step || selector.pin ? std::nullopt : puller_->recall(cancel_);
  if (!found || selector.version.value_or(found->info.version) != found->info.version) return;
  status_.folder_version = found->info.version;
  pending_ = std::move(found);
}

void FolderUpdater::run_command(const VersionInfo& info) {
  // A command that is being tried again stays `retrying`.
  if (status_.ready || status_.failures == 0) status_.state = FollowerStatus::State::kExecuting;
  status_.command_began = std::chrono::system_clock::now();
  write_status();
  // The file gets these two changes at its next write, after the command has ended. If the command
  // fails, nobody knows which weights the engine holds, so the worker is not ready.
  status_.command_began.reset();
  status_.ready = false;
  const CommandResult result =
      run_shell_command({.text = options_.command,
                         .time_limit = options_.command_timeout,
                         .variables = {{"PULSE_VERSION", std::to_string(info.version)},
                                       {"PULSE_STEP", std::to_string(info.step)},
                                       {"PULSE_PATH", folder_.string()},
                                       {"PULSE_DIGEST", info.digest},
                                       {"PULSE_STREAM_ID", info.stream_id}}},
                        cancel_);
  if (!result.succeeded()) monitor_->serves(std::nullopt);
  if (result.kind == CommandResult::Kind::kTimedOut) {
    cancel_.check();  // A signal may have come while the command was being ended.
    fail(Code::kTimeout, "version {}: the command was ended after {:g} s (--exec-timeout)",
         info.version, options_.command_timeout.count());
  }
  if (!result.succeeded())
    fail(Code::kIo, "version {}: the command {}", info.version, result.text());
}

Delivery FolderUpdater::finish_delivery() {
  Delivery delivery{.arrival = pending_.value()};
  if (!options_.command.empty()) {
    const auto start = std::chrono::steady_clock::now();
    run_command(delivery.arrival.info);
    delivery.command = std::chrono::steady_clock::now() - start;
  }
  status_.delivered = std::exchange(pending_, std::nullopt);
  monitor_->serves(delivery.arrival.info);
  monitor_->checked(status_.newest_version);
  status_.ready = true;
  status_.failures = 0;
  status_.state = FollowerStatus::State::kFollowing;
  write_status();
  return delivery;
}

void FolderUpdater::record_retry(const Error& error) {
  record_failure(FollowerStatus::State::kRetrying, error.code(), error.what());
}

void FolderUpdater::run_and_record(const std::function<void()>& work) {
  try {
    work();
    status_.state = FollowerStatus::State::kFinished;
    write_status();
  } catch (const std::exception& thrown) {
    const auto* error = dynamic_cast<const Error*>(&thrown);
    const Code code = error != nullptr ? error->code() : Code::kIo;
    status_.ready = false;
    if (code == Code::kCancelled) {
      status_.state = FollowerStatus::State::kStopped;
      write_status();
    } else {
      record_failure(FollowerStatus::State::kFailed, code, thrown.what());
    }
    throw;
  }
}

void FolderUpdater::record_failure(FollowerStatus::State state, Code code,
                                   const std::string& message) {
  status_.state = state;
  ++status_.failures;
  monitor_->failed(code_name(code), message);
  status_.last_error = {code, message, std::chrono::system_clock::now()};
  write_status();
}

void FolderUpdater::write_status() {
  if (status_file_) status_file_->write(status_);
}

}  // namespace pulse
