#include "codec/rewrite.h"

namespace pulse::codec {
namespace {

// Counts the units that differ in their top kBits.
template <typename Unit, unsigned kBits = 8 * sizeof(Unit)>
uint32_t count_different(ByteView before, ByteView after) {
  uint32_t count = 0;
  for (size_t i = 0; i < after.size() / sizeof(Unit); ++i) {
    const Unit flips = load_lane<Unit>(before.data(), i) ^ load_lane<Unit>(after.data(), i);
    count += flips >> (8 * sizeof(Unit) - kBits) != 0 ? 1 : 0;
  }
  return count;
}

}  // namespace

std::optional<uint32_t> rewritten_elements(Dtype dtype, ByteView before, ByteView after) {
  constexpr size_t kGlanceBytes = 256;
  constexpr size_t kLeastBytes = 16 * kKiB;  // Under this, a trial takes no time to speak of.
  if (after.size() < kLeastBytes) return std::nullopt;
  return with_lane_type(lane_format(dtype).bytes, [&]<typename Lane>(Lane) {
    // FP32 weights all change at every step, and a list still pays while their top halves stay.
    constexpr unsigned kBits = sizeof(Lane) == 1 ? 8 : 16;
    std::optional<uint32_t> changed;
    const size_t glanced = count_different<Lane, kBits>(before, after.first(kGlanceBytes));
    if (2 * glanced < kGlanceBytes / sizeof(Lane)) return changed;
    const size_t replaced = count_different<Lane, kBits>(before, after);
    if (16 * replaced < 15 * (after.size() / sizeof(Lane))) return changed;
    if (sizeof(Lane) < 4) return changed = replaced;
    return changed = element_bytes(dtype) == 4 ? count_different<uint32_t>(before, after)
                                               : count_different<uint64_t>(before, after);
  });
}

}  // namespace pulse::codec
