// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_HUFFMAN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_HUFFMAN_INL_H
#undef PULSE_CODEC_HUFFMAN_INL_H
#else
#define PULSE_CODEC_HUFFMAN_INL_H
#endif

#include <hwy/highway.h>

#include "codec/huffman_kernels.h"

// Each step takes 64 bytes of a list, and one word of a bitmap.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE::huffman {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kStep = 64;

HWY_INLINE uint64_t load_marks(ByteView bitmap, size_t at) {
  if (HWY_LIKELY(at + 8 <= bitmap.size())) return load<uint64_t>(&bitmap[at]);
  uint64_t marks = 0;
  for (size_t i = bitmap.size(); i > at; --i) marks = marks << 8 | bitmap[i - 1];
  return marks;
}

// Stores the marks of the next step, of `left` bytes to go, and returns those that count.
HWY_INLINE uint64_t store_marks(uint64_t marks, size_t left, uint8_t* to) {
  if (HWY_LIKELY(left >= kStep)) {
    store(to, marks);
    return marks;
  }
  marks &= (uint64_t{1} << left) - 1;
  for (size_t i = 0; i < bitmap_bytes(left); ++i) to[i] = static_cast<uint8_t>(marks >> 8 * i);
  return marks;
}

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE size_t count_vectors(uint8_t, ByteView, ByteCounts&) { return 0; }

HWY_INLINE uint64_t marks_above(uint8_t limit, const uint8_t* list) {
  uint64_t marks = 0;
  for (size_t i = 0; i < kStep; ++i) marks |= uint64_t{list[i] > limit} << i;
  return marks;
}

HWY_INLINE uint64_t marks_of_bit(uint8_t first, unsigned bit, const uint8_t* list) {
  uint64_t marks = 0;
  for (size_t i = 0; i < kStep; ++i) marks |= ((uint64_t{list[i]} - first) >> bit & 1) << i;
  return marks;
}

HWY_INLINE void translate_step(const ByteMap& map, const uint8_t* bytes, uint8_t* list) {
  for (size_t i = 0; i < kStep; ++i) list[i] = map.to[bytes[i]];
}

HWY_INLINE void partition_step(uint64_t marks, const uint8_t* list, uint8_t* low, uint8_t* high) {
  for (size_t i = 0; i < kStep; ++i, marks >>= 1) {
    *low = *high = list[i];
    high += marks & 1;
    low += ~marks & 1;
  }
}

HWY_INLINE void merge_step(uint64_t marks, const uint8_t* low, const uint8_t* high, uint8_t* list) {
  for (size_t i = 0; i < kStep; ++i, marks >>= 1) {
    list[i] = static_cast<uint8_t>(*low ^ ((*low ^ *high) & -(marks & 1)));
    high += marks & 1;
    low += ~marks & 1;
  }
}

HWY_INLINE void unslice_step(const uint8_t* symbols, unsigned bits, const uint64_t* marks,
                             uint8_t* list) {
  for (size_t i = 0; i < kStep; ++i) {
    size_t number = 0;
    for (unsigned bit = 0; bit < bits; ++bit) number = 2 * number + (marks[bit] >> i & 1);
    list[i] = symbols[number];
  }
}

#else

using Tag = hn::CappedTag<uint8_t, kStep>;
using Vector = hn::Vec<Tag>;

HWY_INLINE uint64_t marks_of(hn::Mask<Tag> mask) {
  uint64_t marks = 0;
  hn::StoreMaskBits(Tag(), mask, reinterpret_cast<uint8_t*>(&marks));
  return marks;
}

// Counts as many vectors as byte counters can take, and returns how many bytes that is.
HWY_INLINE size_t count_vectors(uint8_t first, ByteView bytes, ByteCounts& counts) {
  const Tag d;
  const size_t end = std::min<size_t>(bytes.size() / hn::Lanes(d), UINT8_MAX) * hn::Lanes(d);
  std::array<Vector, kBandBytes> tallies{};
  for (Vector& tally : tallies) tally = hn::Zero(d);
  for (size_t i = 0; i < end; i += hn::Lanes(d)) {
    const Vector numbers = hn::Sub(hn::LoadU(d, &bytes[i]), hn::Set(d, first));
    HWY_UNROLL(12)
    for (uint8_t n = 0; n < kBandBytes; ++n) {
      tallies[n] = hn::Sub(tallies[n], hn::VecFromMask(d, hn::Eq(numbers, hn::Set(d, n))));
    }
    uint64_t others = marks_of(hn::Gt(numbers, hn::Set(d, kBandBytes - 1)));
    for (; others != 0; others &= others - 1) {
      ++counts[bytes[i + hwy::Num0BitsBelowLS1Bit_Nonzero64(others)]];
    }
  }
  HWY_UNROLL(12)
  for (size_t n = 0; n < kBandBytes; ++n) {
    const auto sums = hn::SumOfLanes(hn::Repartition<uint64_t, Tag>(), hn::SumsOf8(tallies[n]));
    counts[(first + n) % 256] += static_cast<uint32_t>(hn::GetLane(sums));
  }
  return end;
}

HWY_INLINE uint64_t marks_above(uint8_t limit, const uint8_t* list) {
  const Tag d;
  uint64_t marks = 0;
  for (size_t i = 0; i < kStep; i += hn::Lanes(d)) {
    marks |= marks_of(hn::Gt(hn::LoadU(d, list + i), hn::Set(d, limit))) << i;
  }
  return marks;
}

HWY_INLINE uint64_t marks_of_bit(uint8_t first, unsigned bit, const uint8_t* list) {
  const Tag d;
  uint64_t marks = 0;
  for (size_t i = 0; i < kStep; i += hn::Lanes(d)) {
    const Vector numbers = hn::Sub(hn::LoadU(d, list + i), hn::Set(d, first));
    marks |= marks_of(hn::TestBit(numbers, hn::Set(d, static_cast<uint8_t>(1U << bit)))) << i;
  }
  return marks;
}

#if HWY_TARGET == HWY_AVX3_DL  // Highway 1.0 has no byte expand, and no lookup across blocks.

HWY_INLINE Vector look_up_leaf(const uint8_t* symbols, unsigned, Vector numbers) {
  return {_mm512_maskz_permutexvar_epi8(~uint64_t{0}, numbers.raw, _mm512_loadu_si512(symbols))};
}

HWY_INLINE void translate_step(const ByteMap& map, const uint8_t* bytes, uint8_t* list) {
  const __m512i from = _mm512_loadu_si512(bytes);
  const uint8_t* to = map.to.data();
  const __m512i low =
      _mm512_permutex2var_epi8(_mm512_load_si512(to), from, _mm512_load_si512(to + 64));
  const __m512i high =
      _mm512_permutex2var_epi8(_mm512_load_si512(to + 128), from, _mm512_load_si512(to + 192));
  _mm512_storeu_si512(list, _mm512_mask_blend_epi8(_mm512_movepi8_mask(from), low, high));
}

// Each compress merges into its source: the zeroing form waits for its target on Zen 4.
HWY_INLINE void partition_step(uint64_t marks, const uint8_t* list, uint8_t* low, uint8_t* high) {
  const __m512i bytes = _mm512_loadu_si512(list);
  _mm512_storeu_si512(low, _mm512_mask_compress_epi8(bytes, ~marks, bytes));
  _mm512_storeu_si512(high, _mm512_mask_compress_epi8(bytes, marks, bytes));
}

HWY_INLINE void merge_step(uint64_t marks, const uint8_t* low, const uint8_t* high, uint8_t* list) {
  const __m512i lows = _mm512_loadu_si512(low);
  const __m512i spread = _mm512_mask_expand_epi8(lows, ~marks, lows);
  _mm512_storeu_si512(list, _mm512_mask_expand_epi8(spread, marks, _mm512_loadu_si512(high)));
}

#else

// The bytes of a row of 16 for the numbers under 16, and 0 for the others.
HWY_INLINE Vector look_up_row(const uint8_t* row, Vector numbers) {
  const Tag d;
  const Vector columns = hn::SaturatedAdd(numbers, hn::Set(d, 0x70));
  constexpr bool kIgnoresHighBits = HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3;
  const Vector indices = kIgnoresHighBits ? columns : hn::And(columns, hn::Set(d, 0x8F));
  return hn::TableLookupBytesOr0(hn::LoadDup128(d, row), indices);
}

template <size_t kRows>
HWY_INLINE Vector look_up_rows(const uint8_t* table, Vector numbers) {
  Vector found = look_up_row(table, numbers);
  HWY_UNROLL(16)
  for (size_t row = 1; row < kRows; ++row) {
    numbers = hn::Sub(numbers, hn::Set(Tag(), 16));
    found = hn::Or(found, look_up_row(table + 16 * row, numbers));
  }
  return found;
}

HWY_INLINE Vector look_up_leaf(const uint8_t* symbols, unsigned bits, Vector numbers) {
  if (bits <= 4) return hn::TableLookupBytes(hn::LoadDup128(Tag(), symbols), numbers);
  return bits == 5 ? look_up_rows<2>(symbols, numbers) : look_up_rows<4>(symbols, numbers);
}

HWY_INLINE void translate_step(const ByteMap& map, const uint8_t* bytes, uint8_t* list) {
  constexpr size_t kFewRows = 4;
  const Tag d;
  const size_t first = std::min<size_t>(map.least / 16, 16 - kFewRows) * 16;
  for (size_t i = 0; i < kStep; i += hn::Lanes(d)) {
    const Vector numbers = hn::LoadU(d, bytes + i);
    const Vector near = hn::Sub(numbers, hn::Set(d, static_cast<uint8_t>(first)));
    hn::StoreU(map.greatest - first < 16 * kFewRows ? look_up_rows<kFewRows>(&map.to[first], near)
                                                    : look_up_rows<16>(map.to.data(), numbers),
               d, list + i);
  }
}

// Shuffles, by the marks of eight bytes.
struct alignas(16) Shuffles {
  using Table = std::array<std::array<uint8_t, 16>, 256>;

  Table parted{};  // The unmarked bytes from 0, and the marked from 8.
  // One of each adds up to the places of 16 merged bytes: in the high list, or inverted in the low.
  Table merged_front{};
  Table merged_back{};

  constexpr Shuffles() {
    for (size_t marks = 0; marks < 256; ++marks) {
      int high = 0;
      for (uint8_t i = 0; i < 8; ++i) {
        const bool marked = (marks >> i & 1) != 0;
        const int low = i - high;
        parted[marks][marked ? 8 + high : low] = i;
        merged_front[marks][i] = static_cast<uint8_t>(marked ? high : ~low);
        merged_front[marks][8 + i] = static_cast<uint8_t>(std::popcount(marks));
        merged_back[marks][8 + i] = static_cast<uint8_t>(marked ? high : ~(8 + low));
        if (marked) ++high;
      }
    }
  }
};
constexpr Shuffles kShuffles;

HWY_INLINE void partition_step(uint64_t marks, const uint8_t* list, uint8_t* low, uint8_t* high) {
  const hn::FixedTag<uint8_t, 16> d;
  const hn::Half<decltype(d)> half;
  HWY_UNROLL(4)
  for (size_t i = 0; i < kStep; i += 8, marks >>= 8) {
    const auto order = hn::Load(d, kShuffles.parted[marks & 255].data());
    const auto parted = hn::TableLookupBytes(hn::LoadU(half, list + i), order);
    hn::StoreU(hn::LowerHalf(half, parted), half, low + i);
    hn::StoreU(hn::UpperHalf(half, parted), half, high);
    high += hwy::PopCount(marks & 255);
    low -= hwy::PopCount(marks & 255);
  }
}

HWY_INLINE void merge_step(uint64_t marks, const uint8_t* low, const uint8_t* high, uint8_t* list) {
  const hn::FixedTag<uint8_t, 16> d;
  size_t taken = 0;
  HWY_UNROLL(4)
  for (size_t i = 0; i < kStep; i += 16, marks >>= 16) {
    const auto places = hn::Add(hn::Load(d, kShuffles.merged_front[marks & 255].data()),
                                hn::Load(d, kShuffles.merged_back[marks >> 8 & 255].data()));
    const auto highs = hn::TableLookupBytesOr0(hn::LoadU(d, high + taken), places);
    const auto lows = hn::TableLookupBytesOr0(hn::LoadU(d, low + i - taken), hn::Not(places));
    hn::StoreU(hn::Or(highs, lows), d, list + i);
    taken += hwy::PopCount(marks & 0xFFFF);
  }
}

#endif

HWY_INLINE void unslice_step(const uint8_t* symbols, unsigned bits, const uint64_t* marks,
                             uint8_t* list) {
  const Tag d;
  for (size_t i = 0; i < kStep; i += hn::Lanes(d)) {
    Vector numbers = hn::Zero(d);
    for (unsigned bit = 0; bit < bits; ++bit) {
      const uint64_t rest = marks[bit] >> i;
      const auto ones = hn::LoadMaskBits(d, reinterpret_cast<const uint8_t*>(&rest));
      numbers = hn::Sub(hn::Add(numbers, numbers), hn::VecFromMask(d, ones));
    }
    hn::StoreU(look_up_leaf(symbols, bits, numbers), d, list + i);
  }
}

#endif

inline void count_banded(uint8_t first, ByteView bytes, ByteCounts& counts) {
  while (const size_t counted = count_vectors(first, bytes, counts)) bytes = bytes.subspan(counted);
  for (const uint8_t byte : bytes) ++counts[byte];
}

inline void translate(const ByteMap& map, ByteView bytes, uint8_t* list) {
  size_t i = 0;
  for (; i + kStep <= bytes.size(); i += kStep) translate_step(map, &bytes[i], list + i);
  for (; i < bytes.size(); ++i) list[i] = map.to[bytes[i]];
}

inline size_t partition(uint8_t limit, MutableByteView list, uint8_t* high, uint8_t* bitmap) {
  size_t moved = 0;
  for (size_t i = 0; i < list.size(); i += kStep) {
    const uint64_t marks =
        store_marks(marks_above(limit, &list[i]), list.size() - i, bitmap + i / 8);
    partition_step(marks, &list[i], &list[i - moved], high + moved);
    moved += hwy::PopCount(marks);
  }
  return moved;
}

inline void merge(ByteView bitmap, const uint8_t* low, const uint8_t* high, uint8_t* list) {
  for (size_t at = 0; at < bitmap.size(); at += 8) {
    const uint64_t marks = load_marks(bitmap, at);
    merge_step(marks, low, high, list + 8 * at);
    high += hwy::PopCount(marks);
    low += kStep - hwy::PopCount(marks);
  }
}

inline size_t count_marks(ByteView bitmap) {
  const size_t whole = bitmap.size() / 8 * 8;
  size_t count = hwy::PopCount(load_marks(bitmap, whole));
  for (size_t at = 0; at < whole; at += 8) count += hwy::PopCount(load<uint64_t>(&bitmap[at]));
  return count;
}

// The number of bits is a constant, so that the loops over them unroll.
template <unsigned kBits = kMaxLeafBits>
void slice(uint8_t first, unsigned bits, ByteView list, uint8_t* bitmaps) {
  if constexpr (kBits > 1) {
    if (bits < kBits) return slice<kBits - 1>(first, bits, list, bitmaps);
  }
  const size_t stride = bitmap_bytes(list.size());
  for (size_t i = 0; i < list.size(); i += kStep) {
    std::array<uint64_t, kBits> marks{};
    for (unsigned n = 0; n < kBits; ++n) marks[n] = marks_of_bit(first, kBits - 1 - n, &list[i]);
    for (unsigned n = 0; n < kBits; ++n) {
      store_marks(marks[n], list.size() - i, bitmaps + n * stride + i / 8);
    }
  }
}

template <unsigned kBits = kMaxLeafBits>
void unslice(const uint8_t* symbols, unsigned bits, ByteView bitmaps, uint8_t* list) {
  if constexpr (kBits > 1) {
    if (bits < kBits) return unslice<kBits - 1>(symbols, bits, bitmaps, list);
  }
  alignas(64) const auto aligned = load<std::array<uint8_t, 1U << kMaxLeafBits>>(symbols);
  const size_t stride = bitmaps.size() / kBits;
  for (size_t at = 0; at < stride; at += 8) {
    // A bitmap's last word may take in the next bitmap, which only fills the slack.
    std::array<uint64_t, kBits> marks{};
    for (unsigned n = 0; n < kBits; ++n) marks[n] = load_marks(bitmaps, n * stride + at);
    unslice_step(aligned.data(), kBits, marks.data(), list + 8 * at);
  }
}

constexpr HuffmanKernels kKernels{count_banded, translate, partition, merge,
                                  count_marks,  slice<>,   unslice<>};

}  // namespace pulse::codec::HWY_NAMESPACE::huffman
HWY_AFTER_NAMESPACE();

#endif
