#include "store/directory_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <ctime>

#include "base/fail.h"
#include "store/key.h"

namespace pulse {
namespace {

// No key holds a '~', so a temporary file is never taken for an object.
constexpr std::string_view kTemporaryPrefix = ".pulse~";
// Sweeping a live writer's file is safe, since that writer starts again.
constexpr time_t kAbandonedAfterSeconds = time_t{24} * 60 * 60;
constexpr size_t kBytesBetweenCancelChecks = 4 * kMiB;

[[noreturn]] void fail_call(std::string_view action, const fs::path& path) {
  const int cause = errno;
  Code code = Code::kIo;
  if (cause == EACCES || cause == EPERM || cause == EROFS) code = Code::kDenied;
  if (cause == ENOENT || cause == ESTALE) code = Code::kUnavailable;
  fail(code, "cannot {} {}: {}", action, quote(path.string()),
       std::generic_category().message(cause));
}

// Runs `action` again when a file or folder vanished under it: another process may prune a folder
// at any time, and NFS answers ESTALE for a file that another machine replaced.
template <typename Action>
auto despite_races(const Cancel& cancel, Action&& action) {
  constexpr int kAttempts = 20;
  for (int attempt = 1;; ++attempt) {
    cancel.check();
    try {
      return action();
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound && error.code() != Code::kUnavailable) throw;
      if (attempt == kAttempts) throw Error(Code::kUnavailable, error.what());
    }
    cancel.sleep(Seconds(0.001 * (attempt - 1)));
  }
}

void sync_folder(const fs::path& folder) {
  // A folder that may be entered but not read cannot be synced.
  if (::access(folder.c_str(), R_OK) != 0 && errno == EACCES) return;
  File::open(folder).sync();
}

void make_durable_folders(const fs::path& folder) {
  if (::access(folder.c_str(), F_OK) == 0) return;
  make_durable_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) fail_call("create", folder);
  sync_folder(folder.parent_path());
}

// A whole, synced copy of an object under a hidden name, beside its final place.
class StagedFile {
 public:
  explicit StagedFile(const fs::path& folder)
      : path_(folder / (std::string(kTemporaryPrefix) + random_hex(8))) {}
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile() { ::unlink(path_.c_str()); }

  void write(ByteView body, bool durable, const Cancel& cancel) const {
    const fs::path folder = path_.parent_path();
    make_durable_folders(folder);
    if (::access(folder.c_str(), W_OK) != 0) fail_call("write to", folder);
    File file = File::create(path_);
    for (size_t done = 0; done < body.size(); done += kBytesBetweenCancelChecks) {
      cancel.check();
      file.write(done, body.subspan(done, std::min(kBytesBetweenCancelChecks, body.size() - done)));
    }
    if (durable) file.sync();
    file.close();
  }

  [[nodiscard]] bool place_if_absent(const fs::path& target) const {
    if (::link(path_.c_str(), target.c_str()) == 0) return true;
    if (errno == EEXIST) return false;
    if (errno != EPERM && errno != EOPNOTSUPP && errno != ENOSYS) fail_call("create", target);
    if (::renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target.c_str(), RENAME_NOREPLACE) == 0) {
      return true;
    }
    if (errno == EEXIST) return false;
    if (errno != EINVAL && errno != EOPNOTSUPP && errno != ENOSYS) fail_call("create", target);
    fail(Code::kDenied,
         "the file system of {} has neither hard links nor exclusive renames, so it cannot commit "
         "a version safely; if it is a mounted bucket, use the bucket's s3:// address",
         quote(target.parent_path().string()));
  }

  void place(const fs::path& target) const {
    if (::rename(path_.c_str(), target.c_str()) != 0) fail_call("write", target);
  }

 private:
  fs::path path_;
};

class DirectoryStore final : public Store {
 public:
  explicit DirectoryStore(fs::path root) : root_(std::move(root)) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel& cancel) override {
    return despite_races(cancel, [&]() -> std::optional<Bytes> {
      const std::optional<File> file = open_object(key, options.fresh);
      if (!file) return std::nullopt;
      const uint64_t size = file->size();
      if (size > options.max_bytes) {
        fail(Code::kCorrupt, "{} is {} bytes, over the limit of {}", quote(file->path().string()),
             size, options.max_bytes);
      }
      try {
        return file->read(0, size);
      } catch (const Error& error) {
        throw Error(Code::kUnavailable, error.what());  // On NFS, a file deleted while open.
      }
    });
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel& cancel) override {
    return despite_races(cancel, [&]() -> std::optional<uint64_t> {
      const std::optional<File> file = open_object(key, true);
      return file ? std::optional(file->size()) : std::nullopt;
    });
  }

  bool create(const std::string& key, ByteView body, const Cancel& cancel) override {
    const fs::path target = path_of(key);
    return despite_races(cancel, [&] {
      const StagedFile staged(target.parent_path());
      staged.write(body, true, cancel);
      const bool created = staged.place_if_absent(target);
      // Also after a loss: the caller may build on the winner, which must then be durable.
      sync_folder(target.parent_path());
      return created;
    });
  }

  void put(const std::string& key, ByteView body, bool best_effort, const Cancel& cancel) override {
    const fs::path target = path_of(key);
    const auto write = [&] {
      const StagedFile staged(target.parent_path());
      staged.write(body, true, cancel);
      staged.place(target);
      if (!best_effort) sync_folder(target.parent_path());
    };
    if (!best_effort) return despite_races(cancel, write);
    cancel.check();
    try {
      write();
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) throw;
    }
  }

  void remove(const std::string& key, const Cancel& cancel) override {
    const fs::path target = path_of(key);
    despite_races(cancel, [&] {
      if (::unlink(target.c_str()) == 0 || errno == ENOENT) return;
      if (errno != ENOTDIR && errno != EISDIR) fail_call("remove", target);
    });
    prune(target.parent_path());
  }

  std::vector<StoredObject> list(const std::string& prefix, const Cancel& cancel) override {
    check_prefix(prefix);
    return despite_races(cancel, [&] {
      revalidate(prefix);
      std::vector<StoredObject> objects;
      collect(prefix, objects, cancel);
      std::sort(objects.begin(), objects.end(),
                [](const StoredObject& a, const StoredObject& b) { return a.key < b.key; });
      return objects;
    });
  }

  [[nodiscard]] bool writable() const override { return true; }
  [[nodiscard]] std::string describe() const override { return root_.string(); }

 private:
  [[nodiscard]] fs::path path_of(const std::string& key) const {
    check_key(key);
    return root_ / key;
  }

  // Whether the errno of a failed look-up means only that nothing is there.
  [[nodiscard]] bool is_absence(int cause) const {
    std::error_code ignored;
    if (cause == ENOTDIR && fs::is_regular_file(root_, ignored)) {
      fail(Code::kInvalidArgument, "{} is a file, not a folder", quote(root_.string()));
    }
    errno = cause;
    return cause == ENOENT || cause == ENOTDIR;
  }

  // An NFS client trusts a remembered "not found" until it sees that the folder changed. Opening
  // a folder makes it ask the server, so this opens each one on the way to `key`.
  void revalidate(const std::string& key) const {
    fs::path folder = root_.parent_path();
    for (const fs::path& part : root_.filename() / key) {
      const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
      if (descriptor >= 0) ::close(descriptor);
      folder /= part;
    }
  }

  [[nodiscard]] std::optional<File> open_object(const std::string& key, bool fresh) const {
    const fs::path path = path_of(key);
    if (fresh) revalidate(key);
    struct stat status {};
    if (::stat(path.c_str(), &status) != 0 || ::access(path.c_str(), R_OK) != 0) {
      if (is_absence(errno)) return std::nullopt;
      fail_call("read", path);
    }
    if (!S_ISREG(status.st_mode)) return std::nullopt;
    return File::open(path);
  }

  // rmdir refuses a folder that holds anything, and a creator that loses its folder starts again.
  void prune(fs::path folder) const {
    while (folder != root_ && ::rmdir(folder.c_str()) == 0) folder = folder.parent_path();
  }

  [[nodiscard]] std::vector<std::string> names_in(const fs::path& folder) const {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && !is_absence(error.value())) fail_call("list", folder);
    return names;
  }

  void collect(const std::string& prefix, std::vector<StoredObject>& objects,
               const Cancel& cancel) const {
    for (const std::string& name : names_in(root_ / prefix)) {
      cancel.check();
      const std::string key = prefix + name;
      const fs::path path = root_ / key;
      const bool temporary = name.starts_with(kTemporaryPrefix);
      // NFS keeps a deleted file that is still open under a name such as .nfs0000.
      if (!temporary && (!is_key(name) || name.starts_with(".nfs"))) continue;
      struct stat status {};
      if (::stat(path.c_str(), &status) != 0) {
        if (is_absence(errno)) continue;
        fail_call("inspect", path);
      }
      if (temporary) {
        const bool abandoned = std::time(nullptr) - status.st_mtime > kAbandonedAfterSeconds;
        if (abandoned && ::unlink(path.c_str()) == 0) prune(path.parent_path());
      } else if (S_ISDIR(status.st_mode)) {
        collect(key + "/", objects, cancel);
      } else if (S_ISREG(status.st_mode)) {
        objects.push_back({key, static_cast<uint64_t>(status.st_size)});
      }
    }
  }

  fs::path root_;
};

}  // namespace

std::shared_ptr<Store> open_directory_store(const fs::path& root) {
  std::error_code error;
  const fs::path absolute = fs::absolute(root, error);
  if (error) fail(Code::kIo, "cannot resolve {}: {}", quote(root.string()), error.message());
  // Links stay as they are, unless a ".." makes the path's meaning depend on them.
  const bool climbs = std::find(absolute.begin(), absolute.end(), "..") != absolute.end();
  fs::path normal = climbs ? fs::weakly_canonical(absolute, error) : absolute.lexically_normal();
  if (error) normal = absolute;
  if (!normal.has_filename()) normal = normal.parent_path();
  return std::make_shared<DirectoryStore>(normal);
}

}  // namespace pulse
