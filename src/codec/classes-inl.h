// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_CLASSES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_CLASSES_INL_H
#undef PULSE_CODEC_CLASSES_INL_H
#else
#define PULSE_CODEC_CLASSES_INL_H
#endif

#include <hwy/highway.h>

#include "codec/words-inl.h"

// Counts the members of each class, and goes from lanes to ranks within a class and back.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

using WordTag = hn::CappedTag<uint64_t, kRunWords>;

// From two planes to a mask for each of the four values that they spell.
HWY_INLINE void expand_planes(const WordMasks& ones, const WordMasks& twos,
                              std::array<WordMasks, 4>& out) {
  const WordTag d;
  for (size_t i = 0; i < kBlockWords; i += hn::Lanes(d)) {
    const auto one = hn::Load(d, &ones[i]);
    const auto two = hn::Load(d, &twos[i]);
    hn::Store(hn::Not(hn::Or(one, two)), d, &out[0][i]);
    hn::Store(hn::AndNot(two, one), d, &out[1][i]);
    hn::Store(hn::AndNot(one, two), d, &out[2][i]);
    hn::Store(hn::And(one, two), d, &out[3][i]);
  }
}

HWY_INLINE uint64_t members_of(const ClassBlock& block, size_t word, size_t lane_class) {
  const size_t slot = kWordSlots[word];
  return block.low[lane_class % 4][slot] & block.high[lane_class / 4][slot];
}

HWY_INLINE hn::Vec<WordTag> count_members(const WordMasks& low, const WordMasks& high,
                                          size_t slot) {
  const WordTag d;
  const auto members = hn::And(hn::Load(d, &low[slot]), hn::Load(d, &high[slot]));
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_AVX3_DL
  return hn::PopulationCount(members);
#else
  return hn::SumsOf8(
      hn::PopulationCount(hn::BitCast(hn::Repartition<uint8_t, WordTag>(), members)));
#endif
}

// Adds to each lane the one `distance` before it, if there is one.
HWY_INLINE hn::Vec<WordTag> add_earlier_lane(hn::Vec<WordTag> sums, size_t distance) {
  const WordTag d;
  if (distance >= hn::Lanes(d)) return sums;
  const auto from = hn::And(hn::Iota(d, hn::Lanes(d) - distance), hn::Set(d, hn::Lanes(d) - 1));
  return hn::Add(sums, hn::IfThenZeroElse(hn::FirstN(d, distance),
                                          hn::TableLookupLanes(sums, hn::IndicesFromVec(d, from))));
}

// Fills block.starts for the four classes of block.high[group], and returns their members in the
// block as four 16-bit fields.
HWY_INLINE uint64_t count_group(ClassBlock& block, size_t group) {
  const WordTag d;
  const WordMasks& high = block.high[group];
  const auto last_lane = hn::IndicesFromVec(d, hn::Set(d, hn::Lanes(d) - 1));
  // A shuffle that copies each lane's first field to all four.
  const auto first_field = hn::Add(hn::Set(d, 0x0100010001000100),
                                   hn::IfThenElseZero(hn::TestBit(hn::Iota(d, 0), hn::Set(d, 1)),
                                                      hn::Set(d, 0x0808080808080808)));
  auto earlier = hn::Zero(d);
  for (size_t j = 0; j < kRunWords; j += hn::Lanes(d)) {
    // A lane stands for four words. In `inner` its fields go by word, and in `totals` by class.
    alignas(64) std::array<std::array<uint64_t, kRunWords>, 4> inner;
    auto totals = hn::Zero(d);
    for (size_t k = 4; k-- > 0;) {
      const auto one = count_members(block.low[k], high, j);
      const auto two = hn::Add(one, count_members(block.low[k], high, kRunWords + j));
      const auto three = hn::Add(two, count_members(block.low[k], high, 2 * kRunWords + j));
      const auto four = hn::Add(three, count_members(block.low[k], high, 3 * kRunWords + j));
      hn::Store(
          hn::Or(hn::Or(hn::ShiftLeft<16>(one), hn::ShiftLeft<32>(two)), hn::ShiftLeft<48>(three)),
          d, inner[k].data());
      totals = hn::Or(hn::ShiftLeft<16>(totals), four);
    }
    const auto ends =
        hn::Add(earlier, add_earlier_lane(add_earlier_lane(add_earlier_lane(totals, 1), 2), 4));
    auto outer = hn::Sub(ends, totals);
    for (size_t k = 0; k < 4; ++k, outer = hn::ShiftRight<16>(outer)) {
      hn::Store(hn::Add(hn::Load(d, inner[k].data()), hn::TableLookupBytes(outer, first_field)), d,
                reinterpret_cast<uint64_t*>(&block.starts[4 * group + k][4 * j]));
    }
    earlier = hn::TableLookupLanes(ends, last_lane);
  }
  return hn::GetLane(earlier);
}

// How many lanes of the block come before `lane` and have its class.
HWY_INLINE uint32_t rank_in_block(const ClassBlock& block, size_t lane, size_t lane_class) {
  const size_t word = lane / kWordLanes;
  const uint64_t below = low_bits(members_of(block, word, lane_class), lane % kWordLanes);
  return static_cast<uint32_t>(block.starts[lane_class][word] + hwy::PopCount(below));
}

// The index of the last of `kCount` ascending numbers that is at most `limit`, as the first is.
template <size_t kCount, typename Number>
HWY_INLINE size_t last_at_most(const Number* numbers, uint32_t limit) {
  const hn::CappedTag<Number, kCount> d;
  const auto limits = hn::Set(d, static_cast<Number>(limit));
  size_t above = 0;
#if HWY_TARGET != HWY_SCALAR
  if (hn::Lanes(d) < kCount) {  // Counting costs more than comparing, so two vectors share a count.
    const hn::Repartition<uint8_t, decltype(d)> bytes;
    const hn::RepartitionToNarrow<decltype(d)> halves;
    for (size_t i = 0; i < kCount; i += 2 * hn::Lanes(d)) {
      const auto first = hn::VecFromMask(d, hn::Gt(hn::LoadU(d, numbers + i), limits));
      const auto second =
          hn::VecFromMask(d, hn::Gt(hn::LoadU(d, numbers + i + hn::Lanes(d)), limits));
      const auto both = hn::OddEven(hn::BitCast(halves, first), hn::BitCast(halves, second));
      above += hn::CountTrue(bytes, hn::MaskFromVec(hn::BitCast(bytes, both)));
    }
    return kCount - 1 - above / (sizeof(Number) / 2);
  }
#endif
  for (size_t i = 0; i < kCount; i += hn::Lanes(d)) {
    above += hn::CountTrue(d, hn::Gt(hn::LoadU(d, numbers + i), limits));
  }
  return kCount - 1 - above;
}

// Three short passes, so that the cache misses of many ranks overlap.
inline void locate(const ClassIndex& index, uint32_t lane_class, std::span<uint32_t> ranks) {
  constexpr size_t kWidth = ClassIndex::kSearchWidth;
  const int32_t* starts = index.starts[lane_class].data();
  size_t first = 0;
  for (uint32_t& rank : ranks) {  // To the block, and the rank within it.
    while (static_cast<uint32_t>(starts[first + kWidth]) <= rank) first += kWidth;
    const size_t block = first + last_at_most<kWidth>(starts + first, rank);
    rank = static_cast<uint32_t>(block * kBlockLanes + rank - starts[block]);
  }
  for (uint32_t& rank : ranks) {  // To the word, and the rank within it.
    const int16_t* words = index.blocks[rank / kBlockLanes].starts[lane_class].data();
    const size_t word = last_at_most<kBlockWords>(words, rank % kBlockLanes);
    rank = static_cast<uint32_t>(rank + word * kWordLanes - words[word]);
  }
  for (uint32_t& rank : ranks) {
    const uint64_t members =
        members_of(index.blocks[rank / kBlockLanes], rank / kWordLanes % kBlockWords, lane_class);
    rank += nth_set_bit(members, rank % kWordLanes) - rank % kWordLanes;
  }
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
