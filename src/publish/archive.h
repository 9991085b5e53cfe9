#pragma once

#include "base/file.h"
#include "pulse/publisher.h"
#include "stream/records.h"

// Decides which of a run's checkpoints a stream still needs, and in what order.
namespace pulse {

struct SavedStep {
  fs::path path;
  std::optional<uint64_t> step;
};

// If no checkpoint states its step, paths that differ only in their numbers go in the order of
// those, and others stay in the order given. A link to another of them is left out. Throws
// kInvalidArgument if the order is in doubt, or if they are parts of one model.
std::vector<SavedStep> in_step_order(const std::vector<fs::path>& checkpoints);

// The versions that a stream had when this was made.
class ArchiveIndex {
 public:
  // With a key, only the versions that it signed count.
  ArchiveIndex(const Stream& stream, const std::optional<SigningKey>& key, RunOptions run);

  // The newest version with the checkpoint's step, weights and files. It reads the weights if some
  // version has that step and those files: a step alone may be of another run, or from before a
  // restart.
  [[nodiscard]] std::optional<VersionInfo> find(const SavedStep& save, const Cast& cast) const;
  [[nodiscard]] bool is_newest(const VersionInfo& version) const {
    return version.version == versions_.front()->version;
  }
  // Whether the stream has the checkpoint, and a revert has since gone back to before it.
  [[nodiscard]] bool was_undone(const SavedStep& save, const Cast& cast) const;
  // Warns if publishing this checkpoint last takes the stream back to an earlier step.
  void warn_if_behind(const SavedStep& save) const;

 private:
  RunOptions run_;
  std::vector<ManifestPtr> versions_;    // The newest first.
  std::map<uint64_t, uint64_t> undone_;  // The step of each version that a revert has undone.
  uint64_t floor_ = 0;
};

}  // namespace pulse
