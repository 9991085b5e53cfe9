// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_WORDS_INL_H
#undef PULSE_CODEC_WORDS_INL_H
#else
#define PULSE_CODEC_WORDS_INL_H
#endif

#include <hwy/highway.h>

#include "codec/kernels.h"

// From a word of 64 lanes to masks with a bit for each lane.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Words 4j to 4j + 3 sit at position j of four runs, so that count_group can pack their counts
// into one 64-bit lane with no shuffle.
constexpr size_t kRunWords = kBlockWords / 4;
constexpr std::array<uint8_t, kBlockWords> kWordSlots = {0,  8,  16, 24, 1,  9,  17, 25, 2,  10, 18,
                                                         26, 3,  11, 19, 27, 4,  12, 20, 28, 5,  13,
                                                         21, 29, 6,  14, 22, 30, 7,  15, 23, 31};

// Bit p of each lane's class.
using ClassPlanes = std::array<WordMasks, 4>;

#if HWY_TARGET == HWY_SCALAR

template <typename Lane>
HWY_INLINE void mark_equal(const uint8_t* before, const uint8_t* after, uint64_t& mask) {
  mask = 0;
  for (size_t i = 0; i < kWordLanes; ++i) {
    mask |= uint64_t{load_lane<Lane>(before, i) == load_lane<Lane>(after, i)} << i;
  }
}

template <typename Lane>
HWY_INLINE void mark_classes(LaneFormat format, uint32_t window, const uint8_t* lanes, size_t slot,
                             ClassPlanes& planes) {
  std::array<uint64_t, 4> masks{};
  for (size_t i = 0; i < kWordLanes; ++i) {
    const uint64_t lane_class =
        class_of_exponent(window, exponent_of(format, load_lane<Lane>(lanes, i)));
    for (size_t p = 0; p < 4; ++p) masks[p] |= (lane_class >> p & 1) << i;
  }
  for (size_t p = 0; p < 4; ++p) planes[p][slot] = masks[p];
}

#else

using ByteTag = hn::CappedTag<uint8_t, kWordLanes>;
using ByteVector = hn::Vec<ByteTag>;

template <typename Lane>
HWY_INLINE auto load_vector(const uint8_t* from) {
  return hn::BitCast(hn::Repartition<Lane, ByteTag>(), hn::LoadU(ByteTag(), from));
}

// The low byte of each lane of the sizeof(Lane) vectors that `vector_at(byte offset)` gives.
template <typename Lane, typename Source>
HWY_INLINE ByteVector low_bytes(const Source& vector_at) {
  const ByteTag d;
  const size_t n = hn::Lanes(d);
  if constexpr (sizeof(Lane) == 1) {
    return vector_at(0);
  } else if constexpr (sizeof(Lane) == 2) {
    return hn::ConcatEven(d, hn::BitCast(d, vector_at(n)), hn::BitCast(d, vector_at(0)));
  } else {
    const auto low = hn::ConcatEven(d, hn::BitCast(d, vector_at(n)), hn::BitCast(d, vector_at(0)));
    const auto high =
        hn::ConcatEven(d, hn::BitCast(d, vector_at(3 * n)), hn::BitCast(d, vector_at(2 * n)));
    return hn::ConcatEven(d, high, low);
  }
}

HWY_INLINE void store_top_bits(ByteVector bytes, size_t first_lane, uint64_t& mask) {
  const hn::RebindToSigned<ByteTag> d;
  hn::StoreMaskBits(d, hn::Lt(hn::BitCast(d, bytes), hn::Zero(d)),
                    reinterpret_cast<uint8_t*>(&mask) + first_lane / 8);
}

// Structs, since a lambda does not get the target's attributes under every compiler.
template <typename Lane>
struct EqualAt {
  const uint8_t* before;
  const uint8_t* after;
  HWY_INLINE auto operator()(size_t offset) const {
    return hn::VecFromMask(
        hn::Repartition<Lane, ByteTag>(),
        hn::Eq(load_vector<Lane>(before + offset), load_vector<Lane>(after + offset)));
  }
};

template <typename Lane>
struct ShiftedAt {
  const uint8_t* lanes;
  int shift;
  HWY_INLINE auto operator()(size_t offset) const {
    return hn::ShiftRightSame(load_vector<Lane>(lanes + offset), shift);
  }
};

template <typename Lane>
HWY_INLINE void mark_equal(const uint8_t* before, const uint8_t* after, uint64_t& mask) {
  for (size_t i = 0; i < kWordLanes; i += hn::Lanes(ByteTag())) {
    const size_t offset = i * sizeof(Lane);
    store_top_bits(low_bytes<Lane>(EqualAt<Lane>{before + offset, after + offset}), i, mask);
  }
}

template <typename Lane>
HWY_INLINE void mark_classes(LaneFormat format, uint32_t window, const uint8_t* lanes, size_t slot,
                             ClassPlanes& planes) {
  const ByteTag d;
  for (size_t i = 0; i < kWordLanes; i += hn::Lanes(d)) {
    const auto exponents =
        hn::And(low_bytes<Lane>(ShiftedAt<Lane>{lanes + i * sizeof(Lane), format.exponent_shift}),
                hn::Set(d, static_cast<uint8_t>(exponent_count(format) - 1)));
    const auto classes =
        hn::Min(hn::SaturatedSub(exponents, hn::Set(d, static_cast<uint8_t>(window))),
                hn::Set(d, kClasses - 1));
    auto bits =
        hn::BitCast(d, hn::ShiftLeft<4>(hn::BitCast(hn::RepartitionToWide<ByteTag>(), classes)));
    for (size_t p = 4; p-- > 0; bits = hn::Add(bits, bits))
      store_top_bits(bits, i, planes[p][slot]);
  }
}

#endif

HWY_INLINE uint32_t first_set_bit(uint64_t mask) {
  return static_cast<uint32_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(mask));
}

// The position of set bit number `n`, counted from 0, which must exist.
HWY_INLINE uint32_t nth_set_bit(uint64_t mask, uint32_t n) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_BMI2_FMA)
  mask = _pdep_u64(uint64_t{1} << n, mask);
#else
  for (; n > 0; --n) mask &= mask - 1;
#endif
  return first_set_bit(mask);
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
