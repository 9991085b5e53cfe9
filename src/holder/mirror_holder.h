#pragma once

#include "holder/holder.h"
#include "holder/mirror.h"

namespace pulse {

// A mirror of whole tensors. Normally `stage` only lists the changes, and the commit writes them. A
// full copy is decoded straight into the mirror, and so are many patches whose lists would be far
// over the budget. After a throw the mirror is either unchanged or has no label.
class MirrorHolder final : public Holder {
 public:
  struct Options {
    std::optional<Position> position;  // The version that it is taken to hold.
    bool match_by_digest =
        false;            // With no position, whether to look for its version by its digest.
    uint64_t budget = 0;  // The most memory for lists of changes, as StagedChanges takes it.
    bool overwrite =
        false;  // Always decode straight into it, as nobody needs the old weights or the changes.
    // The download must have the same. A commit drops the mirror's other tensors.
    SubsetPtr subset;
  };

  MirrorHolder(Mirror& mirror, Options options);

  [[nodiscard]] const std::shared_ptr<const MemoryWeights>& weights() const { return own_; }

  std::optional<Holding> holding(const std::function<LayoutPtr()>& wanted_layout) override;
  [[nodiscard]] bool starts_from_seed() const override { return true; }
  std::unique_ptr<Staged> stage(Download& download, const Manifest& version,
                                const RunOptions& run) override;
  [[nodiscard]] bool overwrote_holding() const override { return !mirror_.label(); }

 private:
  Mirror& mirror_;
  Options options_;
  std::shared_ptr<const MemoryWeights> own_;  // Null unless it has a version's wanted tensors.
};

}  // namespace pulse
