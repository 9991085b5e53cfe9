#pragma once

#include "patch/digest.h"
#include "patch/file_edits.h"
#include "patch/magic.h"

// A patch's index: everything in the patch except the compressed weights. docs/reference/format.md
// gives its bytes.
namespace pulse {

constexpr uint64_t kMaxIndexBytes = kGiB;

// Positions in the new tensors' bytes laid end to end, in name order.
struct Span {
  uint64_t begin = 0;
  uint64_t end = 0;
};

struct GroupEntry {
  codec::Id codec = codec::Id::kDense;
  uint64_t bytes = 0;
  // Cutting these at the edges of tensors and of cells gives the group's chunks.
  std::vector<Span> spans;
};

// Groups' payloads, one after another behind a magic number. It is one object of a stream, or the
// body of a patch file.
struct Part {
  std::string name;  // Empty in a patch file, which has its own checksum.
  Hash hash{};
  std::vector<GroupEntry> groups;

  [[nodiscard]] uint64_t bytes() const;
};

struct PatchIndex {
  Codec codec = Codec::kContext;
  std::optional<State> base;
  State target;
  bool same_tensors = false;  // Names, dtypes and shapes are the base's.
  bool weights_only = false;  // Made in memory: it fits any files, and leaves them as they are.
  std::optional<Hash> sha256;
  ChangeCounts counts;
  std::vector<FileEdit> edits;
  std::vector<Part> parts;
  // It has no `base`, and brings every file, but its tensors build on a stream's base model.
  bool on_base_model = false;

  [[nodiscard]] Bytes encode() const;
  // Takes bytes from anyone. Throws kCorrupt or kUnsupported.
  static PatchIndex decode(ByteView bytes);

  [[nodiscard]] uint64_t part_bytes() const;
};

codec::Id codec_id(Codec codec);

}  // namespace pulse
