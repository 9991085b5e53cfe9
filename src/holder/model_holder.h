#pragma once

#include "holder/holder.h"
#include "patch/live_model.h"

namespace pulse {

// A live model, on any device, with no copy beside it. Staging and committing write nothing: the
// engine takes the weights from the Staged when it is ready.
class ModelHolder final : public Holder {
 public:
  // A null `model` is one that cannot be seen, so no CRCs come of its patches. `held` has the
  // position and layout that it is taken to have.
  ModelHolder(LiveModelPtr model, std::optional<Holding> held, uint64_t budget)
      : model_(std::move(model)), held_(std::move(held)), budget_(budget) {}

  std::optional<Holding> holding(const std::function<LayoutPtr()>& wanted_layout) override;
  std::unique_ptr<Staged> stage(Download& download, const Manifest& version,
                                const RunOptions& run) override;

 private:
  LiveModelPtr model_;
  std::optional<Holding> held_;
  uint64_t budget_;
};

}  // namespace pulse
