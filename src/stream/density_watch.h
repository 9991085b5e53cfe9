#pragma once

#include "base/fail.h"
#include "pulse/stream.h"

namespace pulse {

// Warns when patches turn dense, once each time that they do.
class DensityWatch {
 public:
  void see(const VersionInfo& info, const Observer& observer) {
    constexpr double kDenseShare = 0.25;
    if (info.full) return;
    const bool dense = info.counts.share_changed() > kDenseShare;
    if (dense && !dense_) {
      observer.warn(fmt::format(
          "patches have turned dense: version {} changed {:.1f}% of the weights, where RL changes "
          "about 1%; check the learning rate, and that the weights are in the serving dtype",
          info.version, 100 * info.counts.share_changed()));
    }
    dense_ = dense;
  }

 private:
  bool dense_ = false;
};

}  // namespace pulse
