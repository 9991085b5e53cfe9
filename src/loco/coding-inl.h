// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_LOCO_CODING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_LOCO_CODING_INL_H
#undef PULSE_LOCO_CODING_INL_H
#else
#define PULSE_LOCO_CODING_INL_H
#endif

#include <hwy/highway.h>

#include "loco/vectors-inl.h"

// Codes which weights are sent, and their values, given the class of theta's exponent.
//
// A fifth of the weights may be sent, which is too many to code as gaps, one at a time. So every
// weight is a yes or a no to one of kCoders binary rANS coders, which run side by side in vectors.
HWY_BEFORE_NAMESPACE();
namespace pulse::loco::HWY_NAMESPACE {

HWY_INLINE Ints class_of(const float* theta) {
  const Ints magnitude = magnitude_of(bits_of(hn::LoadU(FloatTag(), theta)));
  const Ints above = hn::Sub(hn::ShiftRight<kMantissaBits>(magnitude), ints(kLowestExponent));
  return hn::Min(hn::Max(above, ints(0)), ints(kClasses - 1));
}

HWY_INLINE Ints chance_of(const Chances& chances, Ints classes) {
#if HWY_TARGET == HWY_SCALAR
  const auto weight_class = static_cast<size_t>(hn::GetLane(classes));
  return ints(chances.low[weight_class] | chances.high[weight_class] << 8);
#else
  const hn::Repartition<uint8_t, IntTag> d;
  const Ints from = hn::Or(classes, ints(0x80808000));  // The top bit asks for a zero.
  const Ints low = hn::TableLookupBytesOr0(hn::LoadDup128(d, chances.low.data()), from);
  const Ints high = hn::TableLookupBytesOr0(hn::LoadDup128(d, chances.high.data()), from);
  return hn::Or(low, hn::ShiftLeft<8>(high));
#endif
}

inline void select(const float* theta, const float* sent, size_t count, uint32_t floor,
                   Selection& out) {
  const IntTag d;
  uint8_t* marks = &out.marks[out.weights];
  auto* values = reinterpret_cast<int32_t*>(out.values.data());
  size_t entries = out.entries;
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const Ints value = bits_of(hn::LoadU(FloatTag(), sent + i));
    const auto is_sent = hn::Gt(magnitude_of(value), ints(0));
    const Ints classes = class_of(theta + i);
    const Ints mark = hn::Or(classes, hn::IfThenElseZero(is_sent, ints(Selection::kSent)));
    hn::StoreU(hn::DemoteTo(ByteTag(), mark), ByteTag(), marks + i);
    const size_t mask = mask_bits(is_sent);
    hn::StoreU(shuffle(plus(value, ints(0 - floor)), kShuffles.pack, mask), d, values + entries);
    hn::StoreU(hn::DemoteTo(ByteTag(), shuffle(classes, kShuffles.pack, mask)), ByteTag(),
               &out.classes[entries]);
    entries += hwy::PopCount(mask);
  }
  out.weights += count;
  out.entries = entries;
}

// (state / share) * kCertain + state % share. The quotient is under 2^19, so that of floats is out
// by at most one.
HWY_INLINE Ints spread_state(Ints state, Ints share) {
  const IntTag d;
  const Ints guess =
      hn::ConvertTo(d, hn::Div(hn::ConvertTo(FloatTag(), state), hn::ConvertTo(FloatTag(), share)));
  const Ints rest = plus(state, hn::Mul(hn::Neg(guess), share));
  const Ints skipped = hn::Sub(ints(kCertain), share);
  const Ints mend = hn::Sub(hn::IfThenZeroElse(hn::Lt(rest, share), skipped),
                            hn::IfThenElseZero(hn::Lt(rest, ints(0)), skipped));
  return plus(hn::ShiftLeft<kChanceBits>(guess), hn::Add(rest, mend));
}

inline size_t write_positions(const Selection& selection, const Chances& known, CoderStates& out,
                              uint16_t* words) {
  const IntTag d;
  const Chances chances = known;  // Copies, which can stay in registers.
  CoderStates coders;
  coders.fill(kCoderFloor);
  size_t written = 0;
  for (size_t row = selection.weights; row != 0;) {
    row -= kCoders;
    for (size_t i = kCoders; i != 0;) {
      i -= hn::Lanes(d);
      const Ints mark = hn::PromoteTo(d, hn::LoadU(ByteTag(), &selection.marks[row + i]));
      const auto is_sent = hn::Gt(mark, ints(Selection::kSent - 1));
      const Ints chance = chance_of(chances, hn::And(mark, ints(kClasses - 1)));
      const Ints share = hn::IfThenElse(is_sent, chance, hn::Sub(ints(kCertain), chance));

      Ints state = hn::LoadU(d, &coders[i]);
      const auto fits = hn::Lt(hn::ShiftRight<kCoderFloorBits + 16 - kChanceBits>(state), share);
      const size_t full = mask_bits(hn::Not(fits));
      const Ints spilled = shuffle(hn::And(state, ints(0xFFFF)), kShuffles.pack_reversed, full);
      hn::StoreU(hn::DemoteTo(WordTag(), spilled), WordTag(), words + written);
      written += hwy::PopCount(full);
      state = hn::IfThenElse(fits, state, hn::ShiftRight<16>(state));
      state = hn::Add(spread_state(state, share), hn::IfThenZeroElse(is_sent, chance));
      hn::StoreU(state, d, &coders[i]);
    }
  }
  out = coders;
  return written;
}

// Two states take turns, so that a decoder's lookups overlap.
inline void write_values(const Selection& selection, ValueCode code,
                         const tans::Encoder* const* tables, codec::BackwardBitWriter& stream) {
  codec::BackwardBitWriter out = stream;
  const unsigned dropped = dropped_bits(code.value_bits);
  uint32_t first = tans::kStates;
  uint32_t second = tans::kStates;
  for (size_t entry = selection.entries; entry-- != 0;) {
    const uint32_t value = selection.values[entry];
    const uint32_t octave = (value & kMagnitudeMask) >> kMantissaBits;
    const uint32_t symbol = std::min(octave - code.lowest_octave, kEscape);
    const tans::Bits coded =
        tables[selection.classes[entry]]->encode(symbol, symbol == kEscape ? octave : 0, second);
    std::swap(first, second);
    const uint64_t raw = codec::low_bits(value, kMantissaBits) >> dropped << 1 | value >> 31;
    out.prepend(raw << coded.count | coded.value, coded.count + code.value_bits);
  }
  out.prepend(second - tans::kStates, tans::kStateBits);
  out.prepend(first - tans::kStates, tans::kStateBits);
  stream = out;
}

// Lists the sent weights, each as its place with its class above bit 16. Returns how many.
HWY_INLINE size_t read_positions(BlockCursor& cursor, const float* theta, size_t count,
                                 int32_t* places) {
  const IntTag d;
  const Chances chances = cursor.chances;
  CoderStates coders = cursor.coders;
  const uint8_t* words = cursor.words;
  const size_t word_count = cursor.word_count;
  size_t words_read = cursor.words_read;
  size_t entries = 0;
  Ints place = hn::Iota(d, 0);
  for (size_t row = 0; row < count; row += kCoders) {
    for (size_t i = 0; i < kCoders; i += hn::Lanes(d)) {
      const Ints classes = class_of(theta + row + i);
      const Ints chance = chance_of(chances, classes);
      Ints state = hn::LoadU(d, &coders[i]);
      const Ints slot = hn::And(state, ints(kCertain - 1));
      const auto is_sent = hn::Lt(slot, chance);
      const Ints product = hn::Mul(hn::ShiftRight<kChanceBits>(state), chance);
      state =
          hn::IfThenElse(is_sent, hn::Add(product, slot), hn::Sub(hn::Sub(state, chance), product));

      const auto is_low = hn::Lt(state, ints(kCoderFloor));
      const size_t low = mask_bits(is_low);
      const Ints next = load_words(words + 2 * std::min(words_read, word_count));
      const Ints filled = hn::Or(hn::ShiftLeft<16>(state), shuffle(next, kShuffles.unpack, low));
      hn::StoreU(hn::IfThenElse(is_low, filled, state), d, &coders[i]);
      words_read += hwy::PopCount(low);

      const size_t sent = mask_bits(is_sent);
      hn::StoreU(shuffle(hn::Or(place, hn::ShiftLeft<16>(classes)), kShuffles.pack, sent), d,
                 places + entries);
      entries += hwy::PopCount(sent);
      place = hn::Add(place, ints(static_cast<uint32_t>(hn::Lanes(d))));
    }
  }
  cursor.coders = coders;
  cursor.words_read = words_read;
  return entries;
}

template <bool kAdd>
HWY_INLINE void read_values(BlockCursor& cursor, std::span<const int32_t> places, uint32_t floor,
                            float* total) {
  codec::BitReader in = cursor.bits;
  const ValueCode code = cursor.code;
  const tans::Decoder* tables = cursor.tables;
  const unsigned dropped = dropped_bits(code.value_bits);
  size_t first = cursor.states[0];
  size_t second = cursor.states[1];
  uint64_t largest = cursor.largest;
  for (const int32_t place : places) {
    const tans::Step& step = tables[place >> 16][first];
    const uint64_t bits = in.peek();
    first = std::exchange(second, step.next_state + codec::low_bits(bits, step.state_bits));
    uint64_t octave = code.lowest_octave + step.symbol;
    if (HWY_UNLIKELY(step.symbol == kEscape)) {
      octave = codec::low_bits(bits >> step.state_bits, kOctaveBits);
    }
    const uint64_t raw = codec::low_bits(bits >> step.all_bits, code.value_bits);
    in.skip(step.all_bits + code.value_bits);
    const uint64_t magnitude = floor + (octave << kMantissaBits) + (raw >> 1 << dropped);
    if constexpr (kAdd) {
      total[place & 0xFFFF] += std::bit_cast<float>(static_cast<uint32_t>(magnitude | raw << 31));
    } else {
      largest = std::max(largest, magnitude);
    }
  }
  cursor.bits = in;
  cursor.states = {static_cast<uint32_t>(first), static_cast<uint32_t>(second)};
  cursor.largest = largest;
}

inline void read_tile(BlockCursor& cursor, const float* theta, size_t count, uint32_t floor,
                      float* total) {
  std::array<int32_t, kTileWeights + kMostLanes> places;
  const std::span sent(places.data(), read_positions(cursor, theta, count, places.data()));
  if (total == nullptr) {
    read_values<false>(cursor, sent, floor, total);
  } else {
    read_values<true>(cursor, sent, floor, total);
  }
}

}  // namespace pulse::loco::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
