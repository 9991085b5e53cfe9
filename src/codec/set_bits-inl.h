// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_SET_BITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_SET_BITS_INL_H
#undef PULSE_CODEC_SET_BITS_INL_H
#else
#define PULSE_CODEC_SET_BITS_INL_H
#endif

#include <hwy/highway.h>

#include "codec/blocks-inl.h"
#include "codec/classes-inl.h"

// From masks to the positions of their set bits.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

// Walks the set bits of a block's masks. No branch depends on a word's bits, because one that did
// would be mispredicted at nearly every word.
class SetBits {
 public:
  // Reads one word past the block's.
  HWY_INLINE explicit SetBits(const uint64_t* masks) : masks_(masks) {
    const WordTag d;
    for (size_t i = 0; i < kBlockWords; i += hn::Lanes(d)) {
      std::array<uint8_t, 8> bits{};
      hn::StoreMaskBits(d, hn::Eq(hn::Load(d, masks + i), hn::Zero(d)), bits.data());
      later_words_ ^= uint64_t{bits[0]} << i;
    }
    advance();
  }

  [[nodiscard]] HWY_INLINE bool done() const { return word_ == kBlockWords; }
  [[nodiscard]] HWY_INLINE size_t word() const { return word_; }
  [[nodiscard]] HWY_INLINE size_t bit() const { return hwy::Num0BitsBelowLS1Bit_Nonzero64(mask_); }
  HWY_INLINE void advance() {
    const size_t next_word = hwy::Num0BitsBelowLS1Bit_Nonzero64(later_words_);
    const uint64_t next_mask = masks_[next_word];
    const uint64_t after_next = later_words_ & (later_words_ - 1);
    mask_ &= mask_ - 1;
#if HWY_ARCH_X86_64  // Compilers turn three selects on one test into a branch.
    asm("test %0, %0; cmovz %3, %0; cmovz %4, %1; cmovz %5, %2"
        : "+&r"(mask_), "+&r"(word_), "+r"(later_words_)
        : "rm"(next_mask), "r"(next_word), "r"(after_next)
        : "cc");
#else
    const uint64_t spent = mask_ == 0 ? ~uint64_t{0} : 0;
    mask_ |= next_mask & spent;
    word_ ^= (word_ ^ next_word) & spent;
    later_words_ ^= (later_words_ ^ after_next) & spent;
#endif
  }

 private:
  const uint64_t* masks_;
  uint64_t later_words_ = (uint64_t{2} << kBlockWords) - 1;
  uint64_t mask_ = 0;
  size_t word_ = 0;
};

// Positions within a batch, and room for a vector more.
using Positions = std::array<uint16_t, kBatchLanes + 32>;

// Lists the set bits of some blocks' masks, and returns their number. A word follows the masks.
#if HWY_TARGET == HWY_AVX3_DL
// First drops the bytes that are 0, which at the usual share of changes are most.
HWY_INLINE size_t list_set_bits(const uint64_t* masks, size_t blocks, Positions& out) {
  const hn::ScalableTag<uint16_t> d;
  const hn::Rebind<uint8_t, decltype(d)> narrow;
  const size_t n = hn::Lanes(d);
  std::array<uint8_t, kBatchLanes / 8 + 32> bytes;
  std::array<uint16_t, kBatchLanes / 8 + 32> firsts;
  size_t kept = 0;
  auto first = hn::ShiftLeft<3>(hn::Iota(d, 0));
  for (size_t i = 0; i < blocks * kBlockLanes / 8; i += n) {
    const auto some = hn::Load(narrow, reinterpret_cast<const uint8_t*>(masks) + i);
    const __mmask32 used = _mm256_test_epi8_mask(some.raw, some.raw);
    // The forms that zero the rest wait for their target register on AMD.
    _mm256_storeu_epi8(&bytes[kept], _mm256_mask_compress_epi8(some.raw, used, some.raw));
    _mm512_storeu_epi16(&firsts[kept], _mm512_mask_compress_epi16(first.raw, used, first.raw));
    kept += hwy::PopCount(used);
    first = hn::Add(first, hn::Set(d, 8 * n));
  }
  store<uint32_t>(&bytes[kept], 0);
  store<uint64_t>(reinterpret_cast<uint8_t*>(&firsts[kept]), 0);
  const auto spread =
      hn::Add(hn::Mul(hn::ShiftRight<3>(hn::Iota(d, 0)), hn::Set(d, 0x0202)), hn::Set(d, 0x0100));
  const auto bit = hn::And(hn::Iota(d, 0), hn::Set(d, 7));
  size_t count = 0;
  for (size_t i = 0; i < kept; i += 4) {
    const auto four = hn::Set(hn::ScalableTag<uint64_t>(),
                              load<uint64_t>(reinterpret_cast<const uint8_t*>(&firsts[i])));
    const auto all = hn::Add(hn::TableLookupBytes(hn::BitCast(d, four), spread), bit);
    const auto set = load<uint32_t>(&bytes[i]);
    _mm512_storeu_epi16(&out[count], _mm512_mask_compress_epi16(all.raw, set, all.raw));
    count += hwy::PopCount(set);
  }
  return count;
}
#else
HWY_INLINE size_t list_set_bits(const uint64_t* masks, size_t blocks, Positions& out) {
  size_t count = 0;
  for (size_t word = 0; word < blocks * kBlockWords; word += kBlockWords) {
    for (SetBits bits(masks + word); !bits.done(); bits.advance()) {
      out[count++] = static_cast<uint16_t>((word + bits.word()) * kWordLanes + bits.bit());
    }
  }
  return count;
}
#endif

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
