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

template <bool kBf16>
HWY_INLINE Floats move_at(const TileInput& tile, size_t i, Floats start) {
  if (!kBf16) return hn::Sub(start, load_floats(tile.weights + 4 * i));
  return hn::Sub(round_to_bf16(start),
                 floats_of(hn::ShiftLeft<16>(load_words(tile.weights + 2 * i))));
}

// Each of kCoders lanes has a sum of its own, so the width of a vector changes nothing.
template <bool kBf16>
HWY_INLINE Squares measure_as(const TileInput tile) {
  const FloatTag d;
  std::array<float, kCoders> of_move{};
  std::array<float, kCoders> of_s{};
  for (size_t row = 0; row < tile.count; row += kCoders) {
    for (size_t i = 0; i < kCoders; i += hn::Lanes(d)) {
      const Floats moved = move_at<kBf16>(tile, row + i, hn::LoadU(d, tile.theta + row + i));
      const Floats s = hn::Add(moved, hn::LoadU(d, tile.error + row + i));
      hn::StoreU(hn::Add(hn::LoadU(d, &of_move[i]), hn::Mul(moved, moved)), d, &of_move[i]);
      hn::StoreU(hn::Add(hn::LoadU(d, &of_s[i]), hn::Mul(s, s)), d, &of_s[i]);
    }
  }
  Squares sums{};
  for (size_t i = 0; i < kCoders; ++i) sums = {sums.move + of_move[i], sums.s + of_s[i]};
  return sums;
}

inline Squares measure(const TileInput& tile) {
  return tile.is_bf16 ? measure_as<true>(tile) : measure_as<false>(tile);
}

// Calls `sink.take(index, s, sent)` for each vector, and returns the bits of the largest |s|.
//
// Magnitudes round on their bit patterns, to a grid that starts at the threshold. A sent value is
// then within a factor of two of s, which makes their difference exact.
template <bool kBf16, typename Sink>
HWY_INLINE uint32_t split_as(const Gate& gate, const TileInput tile, Sink& sink) {
  const FloatTag d;
  const uint32_t spacing = 1U << dropped_bits(gate.value_bits);
  const Floats gain = hn::Set(d, gate.gain);
  const Ints threshold = ints(gate.threshold);
  const Ints half_threshold =
      ints(gate.threshold == 0 ? 0 : gate.threshold - (1U << kMantissaBits));
  const Ints half_spacing = ints(spacing / 2);
  const Ints grid = ints(~(spacing - 1));
  Ints largest = ints(0);
  for (size_t i = 0; i < tile.count; i += hn::Lanes(d)) {
    fetch_next_tile(tile.error + i);
    fetch_next_tile(tile.weights + (kBf16 ? 2 : 4) * i, kBf16 ? 2 : 4);
    const Floats start = hn::LoadU(d, tile.theta + i);
    const Floats s = hn::Add(move_at<kBf16>(tile, i, start), hn::LoadU(d, tile.error + i));
    const Ints magnitude = magnitude_of(bits_of(s));
    largest = hn::Max(largest, magnitude);
    const auto unseen =
        hn::Eq(round_to_bf16(start), round_to_bf16(hn::Sub(start, hn::Mul(gain, s))));
    const auto held = hn::Or(hn::RebindMask(IntTag(), unseen), hn::Lt(magnitude, half_threshold));
    const Ints above =
        hn::And(plus(hn::Sub(hn::Max(magnitude, threshold), threshold), half_spacing), grid);
    sink.take(
        i, s,
        floats_of(hn::IfThenZeroElse(held, hn::Or(plus(above, threshold), sign_of(bits_of(s))))));
  }
  return largest_lane(largest);
}

template <typename Sink>
HWY_INLINE uint32_t split(const Gate& gate, const TileInput& tile, Sink& sink) {
  return tile.is_bf16 ? split_as<true>(gate, tile, sink) : split_as<false>(gate, tile, sink);
}

struct Merger {
  float* kept;
  float* total;

  HWY_INLINE void take(size_t i, Floats s, Floats sent) const {
    const FloatTag d;
    hn::StoreU(hn::Sub(s, sent), d, kept + i);
    hn::StoreU(hn::Add(hn::LoadU(d, total + i), sent), d, total + i);
  }
};

inline uint32_t add_own(const Gate& gate, const TileInput& tile, float* kept, float* total) {
  Merger merger{};
  merger.kept = kept;
  merger.total = total;
  return split(gate, tile, merger);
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

// Evenly spread over [0, 1), by a hash of the number.
HWY_INLINE Floats random_fractions(uint32_t first) {
  const hn::RebindToUnsigned<IntTag> d;
  auto bits = hn::Add(hn::Iota(d, 0), hn::Set(d, first));
  for (const uint32_t factor : kHashFactors) {
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(d, factor));
  }
  return hn::Mul(hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), hn::ShiftRight<8>(bits))),
                 hn::Set(FloatTag(), 0x1p-24F));
}

inline void round_randomly(const Gate& gate, uint32_t first, size_t count, float* values) {
  const FloatTag d;
  const uint32_t spacing = 1U << dropped_bits(gate.value_bits);
  const Ints threshold = ints(gate.threshold);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const Ints bits = bits_of(hn::LoadU(d, values + i));
    const Ints magnitude = magnitude_of(bits);
    const Mask is_under = hn::Lt(magnitude, threshold);
    const Ints on_grid =
        plus(hn::And(hn::Sub(magnitude, threshold), ints(~(spacing - 1))), threshold);
    const Floats low = floats_of(hn::IfThenZeroElse(is_under, on_grid));
    const Floats high =
        floats_of(hn::IfThenElse(is_under, threshold, plus(on_grid, ints(spacing))));
    const Floats drawn =
        hn::Mul(random_fractions(first + static_cast<uint32_t>(i)), hn::Sub(high, low));
    const Floats chosen =
        hn::IfThenElse(hn::Lt(drawn, hn::Sub(floats_of(magnitude), low)), high, low);
    hn::StoreU(floats_of(hn::Or(bits_of(chosen), sign_of(bits))), d, values + i);
  }
}

template <bool kBf16>
HWY_INLINE void store_weights(Floats theta, uint8_t* to) {
  const size_t lanes = hn::Lanes(FloatTag());
  std::array<std::conditional_t<kBf16, uint16_t, float>, kMostLanes> cast;
  if constexpr (kBf16) {
    store_narrow(hn::And(hn::ShiftRight<16>(bits_of(round_to_bf16(theta))), ints(0xFFFF)),
                 cast.data());
  } else {
    hn::StoreU(theta, FloatTag(), cast.data());
  }
  std::memcpy(to, cast.data(), lanes * sizeof(cast[0]));
}

inline void cast(const float* theta, size_t count, bool is_bf16, uint8_t* weights) {
  if (!is_bf16) return void(std::memcpy(weights, theta, count * sizeof(float)));
  for (size_t i = 0; i < count; i += hn::Lanes(FloatTag())) {
    store_weights<true>(hn::LoadU(FloatTag(), theta + i), weights + 2 * i);
  }
}

template <bool kBf16>
HWY_INLINE void step_as(const OuterStep& outer, size_t count, float* total, float* momentum,
                        float* theta, uint8_t* weights) {
  const FloatTag d;
  const Floats replicas = hn::Set(d, outer.replicas);
  const Floats lr = hn::Set(d, outer.lr);
  const Floats decay = hn::Set(d, outer.momentum);
  const bool corrects = outer.corrects;
  const bool keeps_move = outer.keeps_move;
  const TileInput tile{.weights = weights};
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    fetch_next_tile(momentum + i);
    const Floats mean = hn::Div(hn::LoadU(d, total + i), replicas);
    const Floats earlier = hn::LoadU(d, momentum + i);
    const Floats velocity = hn::Add(corrects ? earlier : hn::Mul(decay, earlier), mean);
    const Floats ahead = hn::Add(mean, hn::Mul(decay, corrects ? mean : velocity));
    const Floats start = hn::LoadU(d, theta + i);
    const Floats stepped = hn::Sub(start, hn::Mul(lr, ahead));
    hn::StoreU(stepped, d, theta + i);
    hn::StoreU(velocity, d, momentum + i);
    hn::StoreU(hn::Zero(d), d, total + i);
    store_weights<kBf16>(keeps_move ? hn::Sub(kBf16 ? round_to_bf16(stepped) : stepped,
                                              move_at<kBf16>(tile, i, start))
                                    : stepped,
                         weights + (kBf16 ? 2 : 4) * i);
  }
}

inline void step(const OuterStep& outer, size_t count, float* total, float* momentum, float* theta,
                 bool is_bf16, uint8_t* weights) {
  if (is_bf16) {
    step_as<true>(outer, count, total, momentum, theta, weights);
  } else {
    step_as<false>(outer, count, total, momentum, theta, weights);
  }
}

}  // namespace pulse::loco::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
