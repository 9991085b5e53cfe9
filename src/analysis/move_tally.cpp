#include "analysis/move_tally.h"

#include "analysis/float_grid.h"

namespace pulse {
namespace {

constexpr uint32_t kNoExponent = UINT32_MAX;

bool is_fnuz(Dtype dtype) { return dtype == Dtype::kF8E4M3Fnuz || dtype == Dtype::kF8E5M2Fnuz; }

int exponent_bias(Dtype dtype) {
  return (1 << (lane_format(dtype).exponent_bits - 1)) - (is_fnuz(dtype) ? 0 : 1);
}

// That of infinities and NaNs, where they have one to themselves.
uint32_t infinite_exponent(Dtype dtype) {
  if (dtype == Dtype::kF8E4M3 || is_fnuz(dtype)) return kNoExponent;
  return codec::exponent_count(lane_format(dtype)) - 1;
}

}  // namespace

void MoveTally::add_chunk(Dtype dtype, ByteView before, const codec::ChangeList& changes) {
  const LaneFormat format = lane_format(dtype);
  if (format.exponent_bits == 0) return;
  Counts& counts = by_dtype_[dtype];
  codec::kernels().count_exponents(format, before, counts.elements);
  const uint32_t infinite = infinite_exponent(dtype);
  codec::with_lane_type(format.bytes, [&](auto zero) {
    using Lane = decltype(zero);
    const auto place = [](uint32_t bits) -> int64_t {
      return static_cast<std::make_signed_t<Lane>>(codec::reorder(static_cast<Lane>(bits)));
    };
    for (size_t i = 0; i < changes.count; ++i) {
      const uint32_t now = changes.values[i];
      const uint32_t old = now ^ changes.flips[i];
      const uint32_t exponent = codec::exponent_of(format, old);
      ++counts.changed[exponent];
      if (codec::exponent_of(format, now) == infinite) {
        ++(exponent == infinite ? stayed_non_finite_ : became_non_finite_);
      } else if (exponent != infinite) {
        // The list is of lanes that differ, so no distance is 0.
        const auto distance = static_cast<uint32_t>(std::abs(place(now) - place(old)));
        ++distances_[std::bit_width(distance) - 1];
      }
    }
  });
}

void MoveTally::add(const MoveTally& more) {
  const auto add_all = [](auto& sums, const auto& terms) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
  };
  for (const auto& [dtype, counts] : more.by_dtype_) {
    add_all(by_dtype_[dtype].elements, counts.elements);
    add_all(by_dtype_[dtype].changed, counts.changed);
  }
  add_all(distances_, more.distances_);
  became_non_finite_ += more.became_non_finite_;
  stayed_non_finite_ += more.stayed_non_finite_;
}

std::vector<SizeChange> MoveTally::by_size() const {
  std::map<double, SizeChange> bins;
  for (const auto& [dtype, counts] : by_dtype_) {
    for (uint32_t exponent = 0; exponent < counts.elements.size(); ++exponent) {
      if (counts.elements[exponent] == 0 || exponent == infinite_exponent(dtype)) continue;
      const double to =
          FloatGrid::power_of_two(static_cast<int>(exponent) + 1 - exponent_bias(dtype));
      const double from = exponent == 0 ? 0 : to / 2;
      SizeChange& bin = bins[from];
      bin.add({counts.elements[exponent], counts.changed[exponent]});
      bin.from = from;
      bin.to = std::max(bin.to, to);
    }
  }
  std::vector<SizeChange> list;
  for (const auto& entry : bins) list.push_back(entry.second);
  return list;
}

std::vector<uint64_t> MoveTally::distances() const {
  std::vector<uint64_t> list(distances_.begin(), distances_.end());
  while (!list.empty() && list.back() == 0) list.pop_back();
  return list;
}

uint64_t MoveTally::non_finite() const {
  uint64_t count = became_non_finite_ + stayed_non_finite_;
  for (const auto& [dtype, counts] : by_dtype_) {
    const uint32_t exponent = infinite_exponent(dtype);
    if (exponent != kNoExponent) count += counts.elements[exponent] - counts.changed[exponent];
  }
  return count;
}

}  // namespace pulse
