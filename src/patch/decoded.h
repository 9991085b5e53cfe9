#pragma once

#include "patch/staged_changes.h"

namespace pulse {

// New weights that have been decoded once, and so can be written without a fault of the patch.
struct Decoded {
  // With the changes listed, if the replay builds on old weights. `budget` is StagedChanges's.
  static Decoded of(const Replay& replay, uint64_t budget, const RunOptions& run);

  [[nodiscard]] const Layout& layout() const { return *weights->layout(); }
  [[nodiscard]] StagedChanges::Kind kind(size_t tensor) const {
    return changes ? changes->kind(tensor) : StagedChanges::Kind::kWhole;
  }
  // Whether the tensor's new bytes are made from old ones, which writing it destroys.
  [[nodiscard]] bool needs_old_bytes(size_t tensor) const {
    return replay != nullptr && replay->chain().ancestor(tensor);
  }
  // Whether two tensors have the same new bytes, so that a model may tie them.
  [[nodiscard]] bool same_bytes(size_t tensor, size_t other) const;

  const Weights* weights = nullptr;
  const Replay* replay = nullptr;             // The same, unless `weights` are a copy of their own.
  std::optional<std::vector<uint64_t>> crcs;  // Of each tensor, unless no old weights were at hand.
  std::unique_ptr<StagedChanges> changes;     // Null if every tensor is whole.
};

}  // namespace pulse
