#include "checkpoint/file_pool.h"

#include <sys/stat.h>

#include <algorithm>

namespace pulse {
namespace {

constexpr size_t kFilesKeptOpen = 32;

}  // namespace

std::shared_ptr<const File> FilePool::get(size_t number) {
  const std::lock_guard lock(mutex_);
  const auto found = std::find_if(slots_.begin(), slots_.end(),
                                  [&](const Slot& slot) { return slot.number == number; });
  if (found != slots_.end()) {
    std::rotate(found, found + 1, slots_.end());
    return slots_.back().file;
  }
  if (slots_.size() >= kFilesKeptOpen) {
    const auto idle = std::find_if(slots_.begin(), slots_.end(),
                                   [](const Slot& slot) { return slot.file.use_count() == 1; });
    if (idle != slots_.end()) {
      // A copy, because changing the count orders this after the last user's release.
      const std::shared_ptr<File> file = idle->file;
      slots_.erase(idle);
      file->close();
    }
  }
  slots_.push_back({number, std::make_shared<File>(open_(number))});
  return slots_.back().file;
}

void FilePool::close_all() {
  const std::lock_guard lock(mutex_);
  for (const Slot& slot : std::exchange(slots_, {})) slot.file->close();
}

std::optional<FileStamp> stamp_at(const fs::path& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  return FileStamp{status.st_ino, static_cast<uint64_t>(status.st_size),
                   status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

}  // namespace pulse
