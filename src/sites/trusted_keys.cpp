#include "sites/trusted_keys.h"

#include "base/fail.h"
#include "base/file.h"

namespace pulse::sites {
namespace {

std::vector<fs::path> key_files_at(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};
  std::vector<fs::path> files;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (name.ends_with(".pub") && !name.starts_with('.')) files.push_back(entry->path());
  }
  if (error) fail(Code::kIo, "cannot list {}: {}", quote(path.string()), error.message());
  if (files.empty()) {
    fail(Code::kInvalidArgument, "{} holds no .pub file, so it names no site to trust",
         quote(path.string()));
  }
  return files;
}

}  // namespace

KeySource keys_in(std::vector<fs::path> paths) {
  return [paths = std::move(paths)] {
    std::vector<PublicKey> keys;
    for (const fs::path& path : paths) {
      for (const fs::path& file : key_files_at(path)) {
        for (const PublicKey& key : PublicKey::load(file)) keys.push_back(key);
      }
    }
    return keys;
  };
}

TrustedKeys::TrustedKeys(KeySource source, const PublicKey& own)
    : source_(std::move(source)), own_(own.hex()) {
  read();
}

void TrustedKeys::refresh(const Observer& observer) {
  try {
    read();
  } catch (const Error& error) {
    observer.warn(fmt::format("LoCo keeps the keys that it trusted before: {}", error.what()));
  }
}

bool TrustedKeys::has(const std::string& key) const {
  const std::lock_guard lock(mutex_);
  return keys_.contains(key);
}

std::set<std::string> TrustedKeys::all() const {
  const std::lock_guard lock(mutex_);
  return keys_;
}

void TrustedKeys::read() {
  std::set<std::string> keys{own_};
  for (const PublicKey& key : source_()) keys.insert(key.hex());
  const std::lock_guard lock(mutex_);
  keys_ = std::move(keys);
}

}  // namespace pulse::sites
