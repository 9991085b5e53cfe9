#pragma once

#include <fmt/core.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>

#include "support/testing.h"
#include "tensor/layout.h"

namespace pulse::testing {

// Files' contents by relative path.
using Tree = std::map<std::string, std::string>;

inline std::string safetensors(std::string_view json, std::string_view data = "") {
  ByteWriter out;
  out.fixed<uint64_t>(json.size());
  return fmt::format("{}{}{}", text_of(out.view()), json, data);
}

// One member of a header's object.
inline std::string entry(std::string_view name, std::string_view dtype, std::string_view shape,
                         uint64_t begin, uint64_t end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, dtype,
                     shape, begin, end);
}

inline std::string header_of_one(std::string_view name, size_t bytes) {
  return safetensors("{" + entry(name, "U8", std::to_string(bytes), 0, bytes) + "}");
}

inline std::string file_of_one(std::string_view name, const std::string& data) {
  return header_of_one(name, data.size()) + data;
}

inline LayoutPtr layout_of(const Tree& table, const Layout* previous = nullptr) {
  std::vector<FileEntry> files;
  for (const auto& [path, content] : table) {
    files.push_back(FileEntry::make(path, path.ends_with(".safetensors"), bytes_of(content)));
  }
  return Layout::from_files(std::move(files), previous);
}

inline std::vector<std::string> tensor_names(const Layout& layout) {
  std::vector<std::string> names;
  for (const TensorInfo& tensor : layout.tensors()) names.push_back(tensor.name);
  return names;
}

inline std::vector<std::string> file_paths(const Layout& layout) {
  std::vector<std::string> paths;
  for (const FileEntry& file : layout.files()) paths.push_back(file.path);
  return paths;
}

inline Tree operator+(Tree first, const Tree& second) {
  first.insert(second.begin(), second.end());
  return first;
}

inline void write_tree(const fs::path& folder, const Tree& tree) {
  make_folders(folder);
  for (const auto& [path, content] : tree) write_file(folder / path, view_of(content));
}

// A link reads as "-> TARGET". Leaves out PULSE's record, and is empty if `folder` is absent.
inline Tree read_tree(const fs::path& folder) {
  Tree tree;
  if (!fs::exists(folder)) return tree;
  for (const fs::directory_entry& found : fs::recursive_directory_iterator(folder)) {
    const std::string path = found.path().lexically_relative(folder).string();
    if (found.is_symlink()) {
      tree[path] = "-> " + fs::read_symlink(found).string();
    } else if (found.is_regular_file() && path != ".pulse.json") {
      tree[path] = text_of(*read_file(found, kGiB));
    }
  }
  return tree;
}

// Runs `body` in a child process, whose failed expectations are printed and give the status 1.
inline int exit_status_of(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    ::_exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

// Runs `body` in a child process whose mounts nobody else sees, or skips the test.
inline void with_own_mounts(const std::function<void()>& body) {
  constexpr int kNotPermitted = 77;
  const int status = exit_status_of([&] {
    if (::unshare(CLONE_NEWNS) != 0 ||
        ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) {
      ::_exit(kNotPermitted);
    }
    body();
  });
  if (status == kNotPermitted) GTEST_SKIP() << "this user may not mount";
  EXPECT_EQ(status, 0);
}

inline void mount_small_disk(const fs::path& folder) {
  make_folders(folder);
  ASSERT_EQ(::mount("tmpfs", folder.c_str(), "tmpfs", 0, "size=256k"), 0);
}

}  // namespace pulse::testing
