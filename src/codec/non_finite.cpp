#include "codec/non_finite.h"

#include "codec/kernels.h"

namespace pulse::codec {
namespace {

// The lanes that are NaN or infinite: those with `bits` under `mask`.
struct NonFinitePattern {
  uint32_t mask = 0;
  uint32_t bits = 0;
  uint32_t odd = 0;  // 1 if only odd lanes count, since they are the top halves of their weights.

  template <typename Lane>
  [[nodiscard]] bool matches(Lane lane) const {
    return (lane & static_cast<Lane>(mask)) == static_cast<Lane>(bits);
  }
  [[nodiscard]] bool covers(size_t lane_number) const { return (lane_number & odd) == odd; }
};

// Empty for a dtype whose values are all finite.
std::optional<NonFinitePattern> non_finite_pattern(Dtype dtype) {
  const auto all_of = [](uint32_t mask, uint32_t odd = 0) {
    return NonFinitePattern{mask, mask, odd};
  };
  switch (dtype) {
    case Dtype::kF8E5M2:
      return all_of(0x7C);
    case Dtype::kF8E4M3:
      return all_of(0x7F);
    case Dtype::kF8E8M0:
      return all_of(0xFF);
    case Dtype::kF8E4M3Fnuz:
    case Dtype::kF8E5M2Fnuz:
      return NonFinitePattern{0xFF, 0x80};
    case Dtype::kF16:
      return all_of(0x7C00);
    case Dtype::kBF16:
      return all_of(0x7F80);
    case Dtype::kF32:
    case Dtype::kC64:
      return all_of(0x7F800000);
    case Dtype::kF64:
      return all_of(0x7FF00000, 1);
    default:
      return std::nullopt;
  }
}

// Nearly every chunk has no such lane, and the compiler makes SIMD of this loop.
template <typename Lane>
bool any_lane_matches(NonFinitePattern pattern, ByteView bytes) {
  Lane found = 0;
  for (size_t i = 0; i < bytes.size() / sizeof(Lane); ++i) {
    found |= static_cast<Lane>(pattern.matches(load_lane<Lane>(bytes.data(), i)));
  }
  return found != 0;
}

void count_lane(NonFiniteChange& change, bool was, bool is) {
  change.turned += is && !was ? 1 : 0;
  change.healed += was && !is ? 1 : 0;
}

}  // namespace

uint64_t count_non_finite(Dtype dtype, ByteView weights) {
  return non_finite_change(dtype, {}, weights).turned;
}

NonFiniteChange non_finite_change(Dtype dtype, ByteView before, ByteView after) {
  NonFiniteChange change;
  const std::optional<NonFinitePattern> pattern = non_finite_pattern(dtype);
  if (!pattern) return change;
  with_lane_type(lane_format(dtype).bytes, [&]<typename Lane>(Lane) {
    if (!any_lane_matches<Lane>(*pattern, after) && !any_lane_matches<Lane>(*pattern, before))
      return;
    for (size_t i = 0; i < after.size() / sizeof(Lane); ++i) {
      if (!pattern->covers(i)) continue;
      count_lane(change, !before.empty() && pattern->matches(load_lane<Lane>(before.data(), i)),
                 pattern->matches(load_lane<Lane>(after.data(), i)));
    }
  });
  return change;
}

NonFiniteChange non_finite_change(Dtype dtype, const ChangeList& changes) {
  NonFiniteChange change;
  const std::optional<NonFinitePattern> found = non_finite_pattern(dtype);
  if (!found) return change;
  const NonFinitePattern pattern = *found;
  const auto was = [&](size_t i) { return pattern.matches(changes.values[i] ^ changes.flips[i]); };
  const auto is = [&](size_t i) { return pattern.matches(changes.values[i]); };
  uint32_t any_crossed = 0;
  for (size_t i = 0; i < changes.count; ++i) any_crossed |= was(i) != is(i) ? 1 : 0;
  if (any_crossed == 0) return change;
  for (size_t i = 0; i < changes.count; ++i) {
    if (pattern.covers(changes.lanes[i])) count_lane(change, was(i), is(i));
  }
  return change;
}

}  // namespace pulse::codec
