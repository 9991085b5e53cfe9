#pragma once

#include "tensor/layout.h"

// How one layout's headers and side files become another's.
namespace pulse {

struct FileEdit {
  enum class Kind : uint8_t {
    kRemove,
    kWrite,
    kRewrite,  // Compressed with the file's old content as a prefix.
  };

  std::string path;
  Kind kind = Kind::kRemove;
  Bytes compressed;  // One zstd frame.
};

// Sorted by path. `before` may be null.
std::vector<FileEdit> diff_file_tables(const Layout* before, const Layout& after);

// The edits may come from anyone. Throws kCorrupt.
LayoutPtr apply_file_edits(const LayoutPtr& before, std::span<const FileEdit> edits);

}  // namespace pulse
