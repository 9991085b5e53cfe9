#pragma once

#include <cstdint>
#include <functional>
#include <optional>

// Choosing the cheapest way to a version. No I/O: the facts come through an Atlas.
namespace pulse {

// A start, and then the patch of every later version up to the target.
struct Route {
  enum class Start : uint8_t { kHeld, kFullVersion, kAnchor };

  Start start = Start::kHeld;
  uint64_t from = 0;
  uint64_t to = 0;
  bool operator==(const Route&) const = default;
};

struct Atlas {
  struct Step {
    bool full = false;
    bool may_have_anchor = false;
    std::optional<uint64_t> bytes;  // Of its patch or full copy; empty if that cannot be used.
  };

  // Empty if the version's manifest cannot be used.
  std::function<std::optional<Step>(uint64_t version)> step;
  // Empty if the version has no anchor that can be used.
  std::function<std::optional<uint64_t>(uint64_t version)> anchor_bytes;
};

// The way from what a reader holds, which is known to be open.
struct HeldRoute {
  uint64_t version = 0;
  uint64_t patch_bytes = 0;  // Of all the patches from there to the target.
};

// What a patch costs besides its bytes: its requests and its pass over the cache.
constexpr uint64_t kStepCost = 1024;

// Looks back from the target only as far as a cheaper start could lie, given that a full copy
// takes about `anchor_estimate` bytes. Empty if there is no way.
std::optional<Route> plan_route(uint64_t target, const std::optional<HeldRoute>& held,
                                uint64_t anchor_estimate, const Atlas& atlas);

}  // namespace pulse
