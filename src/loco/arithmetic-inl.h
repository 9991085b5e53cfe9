// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_LOCO_ARITHMETIC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_LOCO_ARITHMETIC_INL_H
#undef PULSE_LOCO_ARITHMETIC_INL_H
#else
#define PULSE_LOCO_ARITHMETIC_INL_H
#endif

#include <hwy/highway.h>

#include "loco/vectors-inl.h"

// The gate, error feedback, the merge and the outer step.
HWY_BEFORE_NAMESPACE();
namespace pulse::loco::HWY_NAMESPACE {

// To the nearest BF16 value, with ties to even.
HWY_INLINE Floats round_to_bf16(Floats values) {
  const Ints bits = bits_of(values);
  const Ints odd = hn::And(hn::ShiftRight<16>(bits), ints(1));
  return floats_of(hn::And(plus(bits, hn::Add(odd, ints(0x7FFF))), ints(0xFFFF0000)));
}

// Of kCoders weights. Each has a sum of its own, so the width of a vector changes nothing.
template <bool kBf16>
HWY_INLINE void measure_row(const float* theta, const uint8_t* weights, float* move,
                            float* HWY_RESTRICT squares) {
  const FloatTag d;
  for (size_t i = 0; i < kCoders; i += hn::Lanes(d)) {
    fetch_next_tile(weights + (kBf16 ? 2 : 4) * i, kBf16 ? 2 : 4);
    const Floats start = hn::LoadU(d, theta + i);
    const Floats moved = kBf16 ? hn::Sub(round_to_bf16(start),
                                         floats_of(hn::ShiftLeft<16>(load_words(weights + 2 * i))))
                               : hn::Sub(start, load_floats(weights + 4 * i));
    hn::StoreU(moved, d, move + i);
    hn::StoreU(hn::Add(hn::LoadU(d, squares + i), hn::Mul(moved, moved)), d, squares + i);
  }
}

template <bool kBf16>
HWY_INLINE float measure_as(const float* theta, const uint8_t* weights, size_t count, float* move) {
  constexpr size_t kBytes = kBf16 ? 2 : 4;
  std::array<float, kCoders> squares{};
  size_t i = 0;
  for (; i + kCoders <= count; i += kCoders) {
    measure_row<kBf16>(theta + i, weights + i * kBytes, move + i, squares.data());
  }
  if (i < count) {
    std::array<uint8_t, kCoders * kBytes> last{};
    std::memcpy(last.data(), weights + i * kBytes, (count - i) * kBytes);
    measure_row<kBf16>(theta + i, last.data(), move + i, squares.data());
  }
  float sum = 0;
  for (const float square : squares) sum += square;
  return sum;
}

inline float measure(const float* theta, Dtype dtype, const uint8_t* weights, size_t count,
                     float* move) {
  return dtype == Dtype::kBF16 ? measure_as<true>(theta, weights, count, move)
                               : measure_as<false>(theta, weights, count, move);
}

// Magnitudes round on their bit patterns, to a grid that starts at the floor. A sent value is then
// within a factor of two of s, which makes their difference exact.
inline uint32_t split(const Gate& gate, const float* theta, const float* move, const float* error,
                      size_t count, float* sent, float* kept) {
  const FloatTag d;
  const uint32_t spacing = 1U << dropped_bits(gate.value_bits);
  const Floats gain = hn::Set(d, gate.gain);
  const Ints floor = ints(gate.floor);
  const Ints half_floor = ints(gate.floor == 0 ? 0 : gate.floor - (1U << kMantissaBits));
  const Ints half_spacing = ints(spacing / 2);
  const Ints grid = ints(~(spacing - 1));
  Ints largest = ints(0);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    fetch_next_tile(error + i);
    const Floats start = hn::LoadU(d, theta + i);
    const Floats s = hn::Add(hn::LoadU(d, move + i), hn::LoadU(d, error + i));
    const Ints magnitude = magnitude_of(bits_of(s));
    largest = hn::Max(largest, magnitude);
    const auto unseen =
        hn::Eq(round_to_bf16(start), round_to_bf16(hn::Sub(start, hn::Mul(gain, s))));
    const auto held = hn::Or(hn::RebindMask(IntTag(), unseen), hn::Lt(magnitude, half_floor));
    const Ints above = hn::And(plus(hn::Sub(hn::Max(magnitude, floor), floor), half_spacing), grid);
    const Floats value =
        floats_of(hn::IfThenZeroElse(held, hn::Or(plus(above, floor), sign_of(bits_of(s)))));
    hn::StoreU(value, d, sent + i);
    hn::StoreU(hn::Sub(s, value), d, kept + i);
  }
  return largest_lane(largest);
}

inline void add(const uint8_t* values, size_t count, float* total) {
  const FloatTag d;
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    hn::StoreU(hn::Add(hn::LoadU(d, total + i), load_floats(values + 4 * i)), d, total + i);
  }
}

inline uint32_t largest(const uint8_t* values, size_t count) {
  Ints most = ints(0);
  for (size_t i = 0; i < count; i += hn::Lanes(IntTag())) {
    most = hn::Max(most, magnitude_of(bits_of(load_floats(values + 4 * i))));
  }
  return largest_lane(most);
}

inline void step(const OuterStep& outer, size_t count, float* total, float* momentum,
                 float* theta) {
  const FloatTag d;
  const Floats replicas = hn::Set(d, outer.replicas);
  const Floats lr = hn::Set(d, outer.lr);
  const Floats decay = hn::Set(d, outer.momentum);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    fetch_next_tile(momentum + i);
    const Floats mean = hn::Div(hn::LoadU(d, total + i), replicas);
    const Floats velocity = hn::Add(hn::Mul(decay, hn::LoadU(d, momentum + i)), mean);
    const Floats ahead = hn::Add(mean, hn::Mul(decay, velocity));
    hn::StoreU(hn::Sub(hn::LoadU(d, theta + i), hn::Mul(lr, ahead)), d, theta + i);
    hn::StoreU(velocity, d, momentum + i);
    hn::StoreU(hn::Zero(d), d, total + i);
  }
}

inline void cast(const float* theta, Dtype dtype, size_t count, uint8_t* weights) {
  if (dtype != Dtype::kBF16) {
    std::memcpy(weights, theta, count * sizeof(float));
    return;
  }
  const FloatTag d;
  std::array<uint16_t, kTileWeights> halves;
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const Ints bits = bits_of(round_to_bf16(hn::LoadU(d, theta + i)));
    store_narrow(hn::And(hn::ShiftRight<16>(bits), ints(0xFFFF)), &halves[i]);
  }
  std::memcpy(weights, halves.data(), count * sizeof(uint16_t));
}

}  // namespace pulse::loco::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
