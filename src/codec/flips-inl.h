// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_FLIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_FLIPS_INL_H
#undef PULSE_CODEC_FLIPS_INL_H
#else
#define PULSE_CODEC_FLIPS_INL_H
#endif

#include <hwy/highway.h>

#include "codec/crc64.h"
#include "codec/gf64.h"
#include "codec/kernels.h"

// A CRC is linear: flipping `bits` at `n` bytes from the end adds bits * x^(8n) to it. Each flip is
// multiplied by the high part of that power and summed with those that share its low part, and then
// each sum by the low part. So neighbouring flips seldom wait for the same sum.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

struct alignas(16) Product {
  std::array<uint64_t, 2> halves;
};

HWY_INLINE void add_carryless_product(uint64_t a, uint64_t b, Product& sum) {
#if HWY_TARGET == HWY_SCALAR
  for (; a != 0; a &= a - 1) {
    const size_t shift = hwy::Num0BitsBelowLS1Bit_Nonzero64(a);
    sum.halves[0] ^= b << shift;
    sum.halves[1] ^= b >> 1 >> (63 - shift);
  }
#else
  const hn::FixedTag<uint64_t, 2> d;
  const auto product = hn::CLMulLower(hn::Set(d, a), hn::Set(d, b));
  hn::Store(hn::Xor(hn::Load(d, sum.halves.data()), product), d, sum.halves.data());
#endif
}

struct FlipPowers {
  static constexpr size_t kStepBytes = 4;
  static constexpr size_t kRowSteps = 64;
  static constexpr size_t kRowBytes = kStepBytes * kRowSteps;

  FlipPowers() {
    uint64_t power = gf64::kOne;
    for (uint64_t& row : rows) row = std::exchange(power, gf64::shift_bytes(power, kRowBytes));
    // Each of the two reflected products gains an x, and the closing CRC gains x^64.
    power = gf64::kOne;
    for (int i = 0; i < 66; ++i) power = gf64::over_x(power);
    for (Product& step : steps) {
      step.halves = {gf64::shift_bytes(power, 8), power};
      power = gf64::shift_bytes(power, kStepBytes);
    }
  }

  std::array<uint64_t, kChunkBytes / kRowBytes + 1> rows;
  std::array<Product, kRowSteps> steps;
};

inline uint64_t crc_of_flips(unsigned lane_bytes, size_t chunk_bytes,
                             std::span<const uint32_t> lanes, const uint32_t* flips) {
  constexpr size_t kStepBytes = FlipPowers::kStepBytes;
  constexpr size_t kRowSteps = FlipPowers::kRowSteps;
  static const FlipPowers powers;
  if (lanes.empty()) return 0;
  std::array<Product, kRowSteps> sums{};
  for (size_t i = 0; i < lanes.size(); ++i) {
    const size_t distance = chunk_bytes - size_t{lanes[i]} * lane_bytes;
    const size_t steps = (distance + kStepBytes - 1) / kStepBytes;
    add_carryless_product(uint64_t{flips[i]} << 8 * (steps * kStepBytes - distance),
                          powers.rows[steps / kRowSteps], sums[steps % kRowSteps]);
  }
  Product total{};
  for (size_t step = 0; step < sums.size(); ++step) {
    add_carryless_product(sums[step].halves[0], powers.steps[step].halves[0], total);
    add_carryless_product(sums[step].halves[1], powers.steps[step].halves[1], total);
  }
  // The complements undo those that crc64 applies, and leave the bare remainder.
  return ~crc64({reinterpret_cast<const uint8_t*>(total.halves.data()), sizeof(total)},
                ~uint64_t{0});
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
