#include "follow/status_file.h"

#include "base/fail.h"
#include "base/file.h"

namespace pulse {

StatusFile::StatusFile(fs::path path, Observer observer)
    : path_(std::move(path)), observer_(std::move(observer)) {
  with_context("the status file", [&] {
    make_folders(folder_of(path_));
    replace();
  });
  heart_ = std::thread([this] { beat(); });
}

StatusFile::~StatusFile() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  closing_changed_.notify_one();
  heart_.join();
}

void StatusFile::write(const FollowerStatus& status) {
  const std::lock_guard lock(mutex_);
  status_ = status;
  replace_or_warn();
}

void StatusFile::stage(const FollowerStatus& status) {
  const std::lock_guard lock(mutex_);
  status_ = status;
}

void StatusFile::replace() const {
  const std::string line = status_json(status_, std::chrono::system_clock::now()) + "\n";
  replace_file(path_, view_of(line), Durability::kSurvivesProcess);
}

void StatusFile::replace_or_warn() {
  try {
    replace();
    failing_ = false;
  } catch (const std::exception& error) {
    if (!failing_) observer_.warn(fmt::format("the status file is stale: {}", error.what()));
    failing_ = true;
  }
}

void StatusFile::beat() {
  std::unique_lock lock(mutex_);
  while (!closing_changed_.wait_for(lock, std::chrono::seconds(1), [&] { return closing_; })) {
    replace_or_warn();
  }
}

}  // namespace pulse
