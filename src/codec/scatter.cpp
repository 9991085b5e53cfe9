#include "codec/codec.h"
#include "codec/lanes.h"

namespace pulse::codec {

void scatter(unsigned lane_bytes, std::span<const uint32_t> lanes, std::span<const uint32_t> values,
             uint8_t* target) {
  constexpr size_t kAhead = 32;
  with_lane_type(lane_bytes, [=](auto zero) {
    using Lane = decltype(zero);
    for (size_t i = 0; i < lanes.size() + kAhead; ++i) {
      if (i < lanes.size()) __builtin_prefetch(target + lanes[i] * sizeof(Lane), 1);
      if (i >= kAhead) {
        store(target + lanes[i - kAhead] * sizeof(Lane), static_cast<Lane>(values[i - kAhead]));
      }
    }
  });
}

}  // namespace pulse::codec
