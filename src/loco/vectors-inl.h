// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_LOCO_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_LOCO_VECTORS_INL_H
#undef PULSE_LOCO_VECTORS_INL_H
#else
#define PULSE_LOCO_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include "loco/kernels.h"

// The vector types of the kernels, and moves between lanes.
HWY_BEFORE_NAMESPACE();
namespace pulse::loco::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Only AVX-512 packs lanes by itself. A table of shuffles for each mask stays small up to eight.
#undef PULSE_LOCO_AVX512
#define PULSE_LOCO_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
constexpr size_t kMostLanes = PULSE_LOCO_AVX512 ? 16 : 8;
using IntTag = hn::CappedTag<int32_t, kMostLanes>;
using FloatTag = hn::Rebind<float, IntTag>;
using ByteTag = hn::Rebind<uint8_t, IntTag>;
using WordTag = hn::Rebind<uint16_t, IntTag>;
using Ints = hn::Vec<IntTag>;
using Floats = hn::Vec<FloatTag>;
using Mask = hn::Mask<IntTag>;

HWY_INLINE Ints ints(uint32_t bits) { return hn::Set(IntTag(), static_cast<int32_t>(bits)); }
HWY_INLINE Ints bits_of(Floats floats) { return hn::BitCast(IntTag(), floats); }
HWY_INLINE Floats floats_of(Ints bits) { return hn::BitCast(FloatTag(), bits); }
HWY_INLINE Ints magnitude_of(Ints bits) { return hn::And(bits, ints(kMagnitudeMask)); }
HWY_INLINE Ints sign_of(Ints bits) { return hn::And(bits, ints(~kMagnitudeMask)); }

HWY_INLINE Ints plus(Ints left, Ints right) {  // Wraps, which a signed scalar sum must not.
  const hn::RebindToUnsigned<IntTag> d;
  return hn::BitCast(IntTag(), hn::Add(hn::BitCast(d, left), hn::BitCast(d, right)));
}

// Weights and messages lie at any alignment.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_unaligned(Tag d, const uint8_t* from) {
  std::array<hn::TFromD<Tag>, kMostLanes> lanes;
  std::memcpy(lanes.data(), from, hn::Lanes(d) * sizeof(lanes[0]));
  return hn::LoadU(d, lanes.data());
}

HWY_INLINE Ints load_words(const uint8_t* from) {
#if HWY_TARGET == HWY_SCALAR
  return hn::PromoteTo(IntTag(), load_unaligned(WordTag(), from));
#else
  const hn::Repartition<uint8_t, WordTag> bytes;
  return hn::PromoteTo(IntTag(), hn::BitCast(WordTag(), hn::LoadU(bytes, from)));
#endif
}

HWY_INLINE Floats load_floats(const uint8_t* from) {
#if HWY_TARGET == HWY_SCALAR
  return load_unaligned(FloatTag(), from);
#else
  return hn::BitCast(FloatTag(), hn::LoadU(hn::Repartition<uint8_t, IntTag>(), from));
#endif
}

HWY_INLINE uint32_t largest_lane(Ints lanes) {
  return static_cast<uint32_t>(hn::GetLane(hn::MaxOfLanes(IntTag(), lanes)));
}

// Each loop over a tile fetches one array of the next, so that memory is busy while it computes.
HWY_INLINE void fetch_next_tile(const void* here, size_t weight_bytes = sizeof(float)) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(here) + kTileWeights * weight_bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
}

#if PULSE_LOCO_AVX512

HWY_INLINE Ints pack(Ints lanes, Mask mask) {
  return Ints{_mm512_maskz_compress_epi32(mask.raw, lanes.raw)};
}

HWY_INLINE Ints unpack(Ints lanes, Mask mask) {
  return Ints{_mm512_maskz_expand_epi32(mask.raw, lanes.raw)};
}

// Highway 1.0's TruncateTo gives wrong bytes here.
HWY_INLINE void store_narrow(Ints lanes, uint8_t* to) {
  hn::StoreU(hn::Vec<ByteTag>{_mm512_maskz_cvtepi32_epi8(0xFFFF, lanes.raw)}, ByteTag(), to);
}

HWY_INLINE void store_narrow(Ints lanes, uint16_t* to) {
  hn::StoreU(hn::Vec<WordTag>{_mm512_maskz_cvtepi32_epi16(0xFFFF, lanes.raw)}, WordTag(), to);
}

#else

// Each lane must fit the narrower type.
template <typename Narrow>
HWY_INLINE void store_narrow(Ints lanes, Narrow* to) {
  const hn::Rebind<Narrow, IntTag> d;
  hn::StoreU(hn::DemoteTo(d, lanes), d, to);
}

// For each mask, the lane that each lane takes its value from. Highway 1.0 has no expansion, and
// its compression copies its table at every call.
struct Shuffles {
  using Table = std::array<std::array<uint8_t, kMostLanes>, 1 << kMostLanes>;
  Table pack{};
  Table unpack{};
};

constexpr Shuffles kShuffles = [] {
  Shuffles shuffles;
  for (unsigned mask = 0; mask < 1 << kMostLanes; ++mask) {
    uint8_t before = 0;
    for (uint8_t lane = 0; lane < kMostLanes; ++lane) {
      if ((mask >> lane & 1) == 0) continue;
      shuffles.pack[mask][before] = lane;
      shuffles.unpack[mask][lane] = before++;
    }
  }
  return shuffles;
}();

HWY_INLINE Ints shuffle(Ints lanes, const Shuffles::Table& table, Mask mask) {
  std::array<uint8_t, 8> bits{};
  hn::StoreMaskBits(IntTag(), mask, bits.data());
  const Ints from = hn::PromoteTo(IntTag(), hn::LoadU(ByteTag(), table[bits[0]].data()));
  return hn::TableLookupLanes(lanes, hn::IndicesFromVec(IntTag(), from));
}

// Moves the lanes of `mask` to the front, and back.
HWY_INLINE Ints pack(Ints lanes, Mask mask) { return shuffle(lanes, kShuffles.pack, mask); }
HWY_INLINE Ints unpack(Ints lanes, Mask mask) { return shuffle(lanes, kShuffles.unpack, mask); }

#endif

HWY_INLINE Ints look_up(const ByClass& table, Ints classes) {
#if HWY_TARGET == HWY_SCALAR
  return hn::Set(IntTag(), table.whole[static_cast<size_t>(hn::GetLane(classes))]);
#elif PULSE_LOCO_AVX512
  return hn::TableLookupLanes(hn::Load(IntTag(), table.whole.data()),
                              hn::IndicesFromVec(IntTag(), classes));
#else
  const hn::Repartition<uint8_t, IntTag> d;
  const Ints from = hn::Or(classes, ints(0x80808000));  // The top bit asks for a zero.
  const Ints low = hn::TableLookupBytesOr0(hn::LoadDup128(d, table.low.data()), from);
  const Ints high = hn::TableLookupBytesOr0(hn::LoadDup128(d, table.high.data()), from);
  return hn::Or(low, hn::ShiftLeft<8>(high));
#endif
}

}  // namespace pulse::loco::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
