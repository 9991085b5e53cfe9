// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_LISTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_LISTS_INL_H
#undef PULSE_CODEC_LISTS_INL_H
#else
#define PULSE_CODEC_LISTS_INL_H
#endif

#include <hwy/highway.h>

#include "codec/kernels.h"

// The context codec's work on each change. The scalar loops are here to get the target's shifts.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using NumberTag = hn::CappedTag<uint32_t, kWordLanes>;
using Numbers = hn::Vec<NumberTag>;

// The position of the top set bit of numbers from 1 to 2^24, which a float holds exactly.
HWY_INLINE Numbers top_bit(Numbers numbers) {
  const NumberTag d;
  const auto floats = hn::ConvertTo(hn::Rebind<float, NumberTag>(),
                                    hn::BitCast(hn::RebindToSigned<NumberTag>(), numbers));
  return hn::Sub(hn::ShiftRight<23>(hn::BitCast(d, floats)), hn::Set(d, 127));
}

HWY_INLINE Numbers spread_sign(Numbers numbers) {
  return hn::BitCast(NumberTag(),
                     hn::ShiftRight<31>(hn::BitCast(hn::RebindToSigned<NumberTag>(), numbers)));
}

// Splits a vector of changes into the two halves of their Records.
HWY_INLINE void split_changes(LaneFormat format, const ChangeList& changes, size_t first,
                              uint32_t* distance_raws, uint32_t* rests) {
  const NumberTag d;
  const auto one = hn::Set(d, 1);
  // At the top of 32 bits, lanes of any width have the same sign bit and wrap alike.
  const int spare = 32 - 8 * format.bytes;
  const auto magnitude = hn::Set(d, format.sign_magnitude ? ~0U << spare & ~0U >> 1 : 0);
  const auto after = hn::ShiftLeftSame(hn::LoadU(d, &changes.values[first]), spare);
  const auto before = hn::Xor(after, hn::ShiftLeftSame(hn::LoadU(d, &changes.flips[first]), spare));
  const auto step = hn::Sub(hn::Xor(after, hn::And(spread_sign(after), magnitude)),
                            hn::Xor(before, hn::And(spread_sign(before), magnitude)));
  const auto down = spread_sign(step);
  const auto distance = hn::ShiftRightSame(hn::Sub(hn::Xor(step, down), down), spare);
  const auto upper = hn::ShiftRight<16>(distance);
  const auto distance_symbol = hn::IfThenElse(
      hn::Eq(upper, hn::Zero(d)), top_bit(hn::Or(hn::And(distance, hn::Set(d, 0xFFFF)), one)),
      hn::Add(top_bit(upper), hn::Set(d, 16)));
  hn::StoreU(hn::Sub(hn::ShiftLeft<1>(hn::Xor(distance, hn::Shl(one, distance_symbol))), down), d,
             distance_raws);

  const auto gap = hn::And(hn::LoadU(d, &changes.gaps[first]), hn::Set(d, kChunkBytes - 1));
  const auto raw_bits = hn::Sub(top_bit(hn::Or(gap, hn::Set(d, 2))), one);
  const auto top = hn::Shr(gap, raw_bits);
  const auto symbols =
      hn::Or(hn::Add(hn::ShiftLeft<1>(raw_bits), top), hn::ShiftLeft<8>(distance_symbol));
  hn::StoreU(hn::Or(hn::Sub(gap, hn::Shl(top, raw_bits)), hn::ShiftLeft<16>(symbols)), d, rests);
}

inline void record_changes(LaneFormat format, const ChangeList& changes, Record* records,
                           ClassStatistics& statistics) {
  constexpr size_t kBatch = 512;
  std::array<Record*, kClasses> out;
  for (size_t c = 0; c < kClasses; ++c)
    out[c] = std::exchange(records, records + changes.changes[c]);
  std::array<uint32_t, kBatch> distance_raws;
  std::array<uint32_t, kBatch> rests;
  for (size_t first = 0; first < changes.count; first += kBatch) {
    const size_t count = std::min(kBatch, changes.count - first);
    for (size_t i = 0; i < count; i += hn::Lanes(NumberTag())) {
      split_changes(format, changes, first + i, &distance_raws[i], &rests[i]);
    }
    for (size_t i = 0; i < count; ++i) {
      const size_t c = changes.gaps[first + i] >> ChangeList::kClassShift;
      const uint32_t rest = rests[i];
      ++statistics[c].gaps[rest >> 16 & 255];
      ++statistics[c].distances[rest >> 24];
      *out[c]++ = std::bit_cast<Record>(uint64_t{rest} << 32 | distance_raws[i]);
    }
  }
}

inline void write_list(const ListEncoder& tables, std::span<const Record> records,
                       StreamWriter& stream) {
  BackwardBitWriter out = stream.bits;  // Copies, which can stay in registers.
  uint32_t gap_state = stream.states.gaps;
  uint32_t distance_state = stream.states.distances;
  for (const Record* record = records.data() + records.size(); record != records.data();) {
    --record;
    const tans::Bits distance =
        tables.distances.encode(record->distance_symbol, record->distance_raw, distance_state);
    const tans::Bits gap = tables.gaps.encode(record->gap_symbol, record->gap_raw, gap_state);
    if (HWY_LIKELY(gap.count + distance.count <= BackwardBitWriter::kMaxBits)) {
      out.prepend(distance.value << gap.count | gap.value, gap.count + distance.count);
    } else {
      out.prepend(distance.value, distance.count);
      out.prepend(gap.value, gap.count);
    }
  }
  stream = {out, {gap_state, distance_state}};
}

inline size_t read_list(const ListDecoder& tables, uint32_t members, StreamReader& stream,
                        uint32_t* ranks, uint32_t* steps) {
  // Each lookup waits for the last, and indexing the chunk has pushed the tables out of L1.
  for (size_t offset = 0; offset < sizeof(tables); offset += 64) {
    __builtin_prefetch(reinterpret_cast<const uint8_t*>(&tables) + offset);
  }
  BitReader in = stream.bits;  // Copies, which can stay in registers.
  size_t gap_state = stream.states.gaps;
  size_t distance_state = stream.states.distances;
  size_t count = 0;
  for (uint32_t rank = 0; rank < members; ++rank, ++count) {
    const tans::Step& gap = tables.gaps[gap_state];
    const tans::Step& distance = tables.distances[distance_state];
    uint64_t bits = in.peek();
    gap_state = gap.next_state + low_bits(bits, gap.state_bits);
    rank += kGapBases[gap.symbol];
    if (rank >= members) {
      in.skip(gap.state_bits);
      break;
    }
    rank += static_cast<uint32_t>(low_bits(bits, gap.all_bits) >> gap.state_bits);
    if (rank >= members) return SIZE_MAX;

    bits >>= gap.all_bits;
    unsigned used = gap.all_bits + distance.all_bits;
    if (HWY_UNLIKELY(used > BitReader::kPeekBits)) {
      in.skip(gap.all_bits);
      bits = in.peek();
      used = distance.all_bits;
    }
    in.skip(used);
    distance_state = distance.next_state + low_bits(bits, distance.state_bits);
    const auto raw =
        static_cast<uint32_t>(low_bits(bits, distance.all_bits) >> distance.state_bits);
    const uint32_t down = raw & 1;
    steps[count] = ((1U << distance.symbol | raw >> 1) ^ (0 - down)) + down;
    ranks[count] = rank;
  }
  stream = {in, {static_cast<uint32_t>(gap_state), static_cast<uint32_t>(distance_state)}};
  return count;
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
