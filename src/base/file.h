#pragma once

#include <filesystem>

#include "base/bytes.h"

namespace pulse {

namespace fs = std::filesystem;

// Throws for the current errno, as "cannot <action> <path>: <reason>": kNotFound or kIo.
[[noreturn]] void fail_errno(std::string_view action, const fs::path& path);

// What stat says of a file. A write or a replacement changes it.
struct FileStamp {
  uint64_t inode = 0;
  uint64_t size = 0;
  int64_t modified_ns = 0;
  bool operator==(const FileStamp&) const = default;
};

// An open file. Reads and writes name their offset, so threads may share one.
class File {
 public:
  static File open(const fs::path& path);
  // Fails if the path exists. The mode follows the umask.
  static File create(const fs::path& path, unsigned mode = 0666);
  static File open_or_create(const fs::path& path);
  // A file with no name in `folder`, which vanishes when it is closed.
  static File anonymous(const fs::path& folder);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // Fills `out`, or throws kIo if the file ends first.
  void read(uint64_t offset, MutableByteView out) const;
  [[nodiscard]] Bytes read(uint64_t offset, size_t size) const;
  void write(uint64_t offset, ByteView bytes) const;
  void sync() const;
  // Closes now, to learn of write errors that a network file system reports late.
  void close();
  // An exclusive lock until the file is closed. False if another holds it.
  [[nodiscard]] bool try_lock() const;

  [[nodiscard]] FileStamp stamp() const;
  [[nodiscard]] uint64_t size() const { return stamp().size; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  File(const fs::path& path, int flags, unsigned mode, std::string_view action);

  int descriptor_;
  fs::path path_;
};

// Empty if the file is absent. Throws kCorrupt if it is over `max_bytes`.
std::optional<Bytes> read_file(const fs::path& path, uint64_t max_bytes);

enum class Durability { kSurvivesProcess, kSurvivesPowerLoss };

// A file that takes the place of `path` by one rename at commit, or else is removed.
class PendingFile {
 public:
  explicit PendingFile(fs::path path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  [[nodiscard]] const File& file() const { return file_; }
  void commit(Durability durability);

 private:
  fs::path path_;
  File file_;
  bool committed_ = false;
};

void replace_file(const fs::path& path, ByteView bytes, Durability durability);
void make_folders(const fs::path& path);
// The folder that holds `path`; "." for a bare name.
fs::path folder_of(const fs::path& path);
// PULSE's folder in the user's cache. Throws kInvalidArgument if there is no home.
fs::path user_cache_folder();

}  // namespace pulse
