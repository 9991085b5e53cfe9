#include "stream/route.h"

namespace pulse {

std::optional<Route> plan_route(uint64_t target, const std::optional<HeldRoute>& held,
                                uint64_t anchor_estimate, const Atlas& atlas) {
  std::optional<Route> from_held;
  uint64_t held_cost = UINT64_MAX;
  if (held) {
    from_held = Route{Route::Start::kHeld, held->version, target};
    held_cost = held->patch_bytes + kStepCost * (target - held->version);
  }
  uint64_t cost = 0;
  for (uint64_t version = target;; --version) {
    if (held && (version == held->version || cost + anchor_estimate >= held_cost)) return from_held;
    const std::optional<Atlas::Step> step = atlas.step(version);
    if (!step) return std::nullopt;
    if (step->full) {
      if (!step->bytes) return std::nullopt;
      return Route{Route::Start::kFullVersion, version, target};
    }
    if (step->may_have_anchor) {
      // Anchors are all about one size, so the newest is the cheapest.
      if (const std::optional<uint64_t> bytes = atlas.anchor_bytes(version)) {
        return cost + *bytes < held_cost ? Route{Route::Start::kAnchor, version, target}
                                         : from_held;
      }
    }
    if (!step->bytes || version == 0) return std::nullopt;
    cost += *step->bytes + kStepCost;
  }
}

}  // namespace pulse
