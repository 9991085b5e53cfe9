#include "holder/model_holder.h"

#include "patch/matching.h"

namespace pulse {

std::optional<Holding> ModelHolder::holding(const std::function<LayoutPtr()>& wanted_layout) {
  if (!model_) return held_;
  try {
    if (held_)
      return Holding{held_->position, held_->layout, match_for_reading(held_->layout, *model_)};
  } catch (const Error& error) {
    // The caller may have rebuilt the model for a version with other tensors.
    if (error.code() != Code::kInvalidArgument) throw;
  }
  const LayoutPtr layout = wanted_layout();
  return Holding{std::nullopt, layout, match_for_reading(layout, *model_)};
}

std::unique_ptr<Staged> ModelHolder::stage(Download& download, const Manifest& /*version*/,
                                           const RunOptions& run) {
  auto staged = std::make_unique<Staged>();
  staged->decoded = Decoded::of(download.replay(), budget_, run);
  return staged;
}

}  // namespace pulse
