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

// Words 4j to 4j + 3 sit at position j of four runs, so that count_classes can pack their counts
// into one 64-bit lane with no shuffle.
HWY_INLINE size_t plane_slot(size_t word) { return word % 4 * (kBlockWords / 4) + word / 4; }

#if HWY_TARGET == HWY_SCALAR

template <typename Lane>
HWY_INLINE void mark_changes(const uint8_t* before, const uint8_t* after, uint64_t& mask) {
  mask = 0;
  for (size_t i = 0; i < kWordLanes; ++i) {
    mask |= uint64_t{load_lane<Lane>(before, i) != load_lane<Lane>(after, i)} << i;
  }
}

template <typename Lane>
HWY_INLINE void mark_classes(LaneFormat format, uint32_t window, const uint8_t* lanes, size_t slot,
                             ClassBlock& block) {
  std::array<uint64_t, 4> planes{};
  for (size_t i = 0; i < kWordLanes; ++i) {
    const uint64_t lane_class = class_of(format, window, load_lane<Lane>(lanes, i));
    for (size_t p = 0; p < 4; ++p) planes[p] |= (lane_class >> p & 1) << i;
  }
  for (size_t p = 0; p < 4; ++p) block.planes[p][slot] = planes[p];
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

HWY_INLINE void store_bit(ByteVector bytes, uint8_t bit, size_t first_lane, uint64_t& mask) {
  const ByteTag d;
  hn::StoreMaskBits(d, hn::TestBit(bytes, hn::Set(d, bit)),
                    reinterpret_cast<uint8_t*>(&mask) + first_lane / 8);
}

// Structs, since a lambda does not get the target's attributes under every compiler.
template <typename Lane>
struct DiffersAt {
  const uint8_t* before;
  const uint8_t* after;
  HWY_INLINE auto operator()(size_t offset) const {
    const auto flips =
        hn::Xor(load_vector<Lane>(before + offset), load_vector<Lane>(after + offset));
    return hn::Min(flips, hn::Set(hn::Repartition<Lane, ByteTag>(), 1));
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
HWY_INLINE void mark_changes(const uint8_t* before, const uint8_t* after, uint64_t& mask) {
  for (size_t i = 0; i < kWordLanes; i += hn::Lanes(ByteTag())) {
    const size_t offset = i * sizeof(Lane);
    store_bit(low_bytes<Lane>(DiffersAt<Lane>{before + offset, after + offset}), 1, i, mask);
  }
}

template <typename Lane>
HWY_INLINE void mark_classes(LaneFormat format, uint32_t window, const uint8_t* lanes, size_t slot,
                             ClassBlock& block) {
  const ByteTag d;
  for (size_t i = 0; i < kWordLanes; i += hn::Lanes(d)) {
    const auto exponents =
        hn::And(low_bytes<Lane>(ShiftedAt<Lane>{lanes + i * sizeof(Lane), format.exponent_shift}),
                hn::Set(d, static_cast<uint8_t>(exponent_count(format) - 1)));
    const auto classes =
        hn::Min(hn::SaturatedSub(exponents, hn::Set(d, static_cast<uint8_t>(window))),
                hn::Set(d, kClasses - 1));
    store_bit(classes, 1, i, block.planes[0][slot]);
    store_bit(classes, 2, i, block.planes[1][slot]);
    store_bit(classes, 4, i, block.planes[2][slot]);
    store_bit(classes, 8, i, block.planes[3][slot]);
  }
}

#endif

// The lanes of a word that have a class.
HWY_INLINE uint64_t members_of(const ClassBlock& block, size_t word, uint64_t lane_class) {
  const size_t slot = plane_slot(word);
  return (block.planes[0][slot] ^ ((lane_class & 1) - 1)) &
         (block.planes[1][slot] ^ ((lane_class >> 1 & 1) - 1)) &
         (block.planes[2][slot] ^ ((lane_class >> 2 & 1) - 1)) &
         (block.planes[3][slot] ^ ((lane_class >> 3 & 1) - 1));
}

// The position of set bit number `n`, counted from 0, which must exist.
HWY_INLINE uint32_t nth_set_bit(uint64_t mask, uint32_t n) {
#if HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_BMI2_FMA)
  mask = _pdep_u64(uint64_t{1} << n, mask);
#else
  for (; n > 0; --n) mask &= mask - 1;
#endif
  return static_cast<uint32_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(mask));
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
