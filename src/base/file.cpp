#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "base/fail.h"

namespace pulse {

void fail_errno(std::string_view action, const fs::path& path) {
  const int cause = errno;
  fail(cause == ENOENT ? Code::kNotFound : Code::kIo, "cannot {} {}: {}", action,
       quote(path.string()), std::generic_category().message(cause));
}

File::File(const fs::path& path, int flags, unsigned mode, std::string_view action)
    // Without O_NONBLOCK, opening a named pipe would wait for ever.
    : descriptor_(::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode)), path_(path) {
  if (descriptor_ < 0) fail_errno(action, path);
}

File File::open(const fs::path& path) { return {path, O_RDONLY, 0, "open"}; }

File File::create(const fs::path& path, unsigned mode) {
  return {path, O_RDWR | O_CREAT | O_EXCL, mode, "create"};
}

File File::open_or_create(const fs::path& path) { return {path, O_RDWR | O_CREAT, 0666, "open"}; }

File File::anonymous(const fs::path& folder) {
  File file = create(folder / (".pulse-spool-" + random_hex(8)), 0600);
  ::unlink(file.path_.c_str());
  return file;
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), path_(std::move(other.path_)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void File::read(uint64_t offset, MutableByteView out) const {
  while (!out.empty()) {
    const ssize_t got = ::pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail_errno("read", path_);
    if (got == 0) fail(Code::kIo, "{} shrank while it was being read", quote(path_.string()));
    out = out.subspan(got);
    offset += got;
  }
}

Bytes File::read(uint64_t offset, size_t size) const {
  Bytes bytes(size);
  read(offset, bytes);
  return bytes;
}

void File::write(uint64_t offset, ByteView bytes) const {
  while (!bytes.empty()) {
    const ssize_t put =
        ::pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) fail_errno("write", path_);
    bytes = bytes.subspan(put);
    offset += put;
  }
}

void File::sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) fail_errno("write", path_);
}

void File::close() {
  if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) fail_errno("write", path_);
}

bool File::try_lock() const {
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  // Lustre and some NFS mounts have no locks; refusing to work there would help nobody.
  if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) return true;
  fail_errno("lock", path_);
}

FileStamp File::stamp() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0) fail_errno("inspect", path_);
  return {status.st_ino, static_cast<uint64_t>(status.st_size),
          status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec};
}

std::optional<Bytes> read_file(const fs::path& path, uint64_t max_bytes) {
  try {
    const File file = File::open(path);
    const uint64_t size = file.size();
    if (size > max_bytes) {
      fail(Code::kCorrupt, "{} is {} bytes, over the limit of {}", quote(path.string()), size,
           max_bytes);
    }
    return file.read(0, size);
  } catch (const Error& error) {
    if (error.code() == Code::kNotFound) return std::nullopt;
    throw;
  }
}

PendingFile::PendingFile(fs::path path)
    : path_(std::move(path)), file_(with_context("cannot write " + quote(path_.string()), [&] {
        return File::create(folder_of(path_) / (".pulse-tmp-" + random_hex(8)));
      })) {}

PendingFile::~PendingFile() {
  if (!committed_) ::unlink(file_.path().c_str());
}

void PendingFile::commit(Durability durability) {
  if (durability == Durability::kSurvivesPowerLoss) file_.sync();
  file_.close();
  if (::rename(file_.path().c_str(), path_.c_str()) != 0) fail_errno("write", path_);
  committed_ = true;
  if (durability == Durability::kSurvivesPowerLoss) File::open(folder_of(path_)).sync();
}

void replace_file(const fs::path& path, ByteView bytes, Durability durability) {
  PendingFile pending(path);
  pending.file().write(0, bytes);
  pending.commit(durability);
}

void make_folders(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) fail(Code::kIo, "cannot create {}: {}", quote(path.string()), error.message());
}

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

fs::path user_cache_folder() {
  const auto absolute_path_in = [](const char* variable) {
    const char* value = std::getenv(variable);
    return value != nullptr && *value == '/' ? fs::path(value) : fs::path();
  };
  if (const fs::path cache = absolute_path_in("XDG_CACHE_HOME"); !cache.empty())
    return cache / "pulse";
  const fs::path home = absolute_path_in("HOME");
  if (home.empty()) fail(Code::kInvalidArgument, "HOME is not set");
  return home / ".cache" / "pulse";
}

}  // namespace pulse
