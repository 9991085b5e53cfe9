#pragma once

#include "stream/download.h"

// What a stream stores of its base model: always a table of its tensors, and a copy of them once
// `detach` has run. Neither is ever collected. receive/base_search.h finds the tensors themselves.
namespace pulse {

struct BaseTable {
  struct Row {
    TensorInfo info;
    uint64_t crc = 0;
    Hash sha256{};
    std::string file;  // The Hub's file that holds it. Empty for any other kind of base.
  };
  std::vector<Row> rows;  // Sorted by name.

  [[nodiscard]] Bytes encode() const;
  // Takes bytes from anyone. Throws kCorrupt or kUnsupported.
  static BaseTable decode(ByteView bytes);
};

// The same for a file on every machine that mounts it, and different for a copy of that file.
Hash file_identity(const fs::path& file);

namespace keys {

// A copy's folder under data/ starts with this, and not with a version.
constexpr std::string_view kBaseCopyFolder = "base-";

std::string base_table(const BaseModel& model);
std::string base_copy(const BaseModel& model);

}  // namespace keys

// Throws kNotFound or kCorrupt.
BaseTable fetch_base_table(const StreamAccess& access, const BaseModel& model,
                           const Cancel& cancel);

// The stream's own copy of the base, if it has one. The payload's `version` means nothing.
std::optional<VersionPayload> find_base_copy(const StreamAccess& access, const BaseModel& model,
                                             const Cancel& cancel);

// Deletes the copies that the record does not name. Garbage collection leaves them alone, since it
// cannot tell whether one is still uploading. Once a copy has its record, no other can get one.
void remove_other_base_copies(const StreamAccess& access, const BaseModel& model,
                              const Cancel& cancel);

}  // namespace pulse
