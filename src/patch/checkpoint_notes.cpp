#include "patch/checkpoint_notes.h"

#include "base/fail.h"
#include "tensor/file_names.h"

namespace pulse {

void note_left_out(const Checkpoint& checkpoint, const Observer& observer) {
  std::string names;
  for (const std::string& name : checkpoint.left_out()) {
    if (name != kRecordName) names += (names.empty() ? "" : ", ") + quote(name);
  }
  if (!names.empty()) observer.note("left out, as not part of the model: " + names);
}

CheckpointInfo describe_checkpoint(const Layout& layout, const Hash& digest) {
  CheckpointInfo info{layout.tensors().size(), layout.total_bytes(), to_hex(digest)};
  for (const FileEntry& file : layout.files()) info.files.push_back(file.path);
  return info;
}

}  // namespace pulse
