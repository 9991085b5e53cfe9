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

// If no checkpoint states its step, they stay in the order given, unless that looks like a shell's
// sorting of numbers as text. Throws kInvalidArgument if the order is in doubt.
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
    return version.version == versions_.back()->version;
  }
  // Warns if publishing this checkpoint last takes the stream back to an earlier step.
  void warn_if_behind(const SavedStep& save) const;

 private:
  RunOptions run_;
  std::vector<ManifestPtr> versions_;
  uint64_t floor_ = 0;
};

}  // namespace pulse
