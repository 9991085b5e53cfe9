#pragma once

#include "holder/holder.h"
#include "holder/mirror.h"

namespace pulse {

// A mirror of whole tensors. It changes only at the commit, which also gives the changes. But a
// full copy, or many patches whose changes are far past the budget, go straight into it. After a
// throw it is as it was, or unsettled.
class MirrorHolder final : public Holder {
 public:
  struct Options {
    std::optional<Position> position;  // The version that it is taken to hold.
    bool recognise = false;            // Failing that, whether to look for one by its digest.
    uint64_t budget = 0;               // For StagedChanges.
    bool disposable =
        false;  // Nobody needs the changes or the old weights, so all goes straight in.
  };

  MirrorHolder(Mirror& mirror, Options options);

  [[nodiscard]] const std::shared_ptr<const MemoryWeights>& weights() const { return own_; }

  std::optional<Holding> holding(const std::function<LayoutPtr()>& wanted_layout) override;
  std::unique_ptr<Staged> stage(Download& download, const Manifest& version,
                                const RunOptions& run) override;
  [[nodiscard]] bool used_up() const override { return !mirror_.label(); }

 private:
  Mirror& mirror_;
  Options options_;
  std::shared_ptr<const MemoryWeights> own_;  // Null unless it holds a whole version.
};

}  // namespace pulse
