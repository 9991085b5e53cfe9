// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_FLIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_FLIPS_INL_H
#undef PULSE_CODEC_FLIPS_INL_H
#else
#define PULSE_CODEC_FLIPS_INL_H
#endif

#include <hwy/highway.h>

#include "codec/crc64.h"
#include "codec/gf64.h"
#include "codec/kernels.h"

// A CRC is linear: flipping `bits` at offset `o` of `n` bytes adds bits * x^(8n - 8o) to it. Each
// flip is multiplied by its row's part of that power and summed with those of its column, and then
// each sum by the column's part. So neighbouring flips seldom wait for the same sum.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

struct alignas(16) Product {
  std::array<uint64_t, 2> halves;
};

#if HWY_TARGET != HWY_SCALAR
HWY_INLINE void add_product(hn::Vec<hn::FixedTag<uint64_t, 2>> product, Product& sum) {
  const hn::FixedTag<uint64_t, 2> d;
  hn::Store(hn::Xor(hn::Load(d, sum.halves.data()), product), d, sum.halves.data());
}
#endif

HWY_INLINE void add_carryless_product(uint64_t a, uint64_t b, Product& sum) {
#if HWY_TARGET == HWY_SCALAR
  for (; a != 0; a &= a - 1) {
    const size_t shift = hwy::Num0BitsBelowLS1Bit_Nonzero64(a);
    sum.halves[0] ^= b << shift;
    sum.halves[1] ^= b >> 1 >> (63 - shift);
  }
#else
  const hn::FixedTag<uint64_t, 2> d;
#if !HWY_ARCH_X86 || HWY_TARGET > HWY_SSE4 || defined(HWY_DISABLE_PCLMUL_AES)
  // Highway's emulation sums the terms of each bit in four bits, which 16 terms overflow. Without
  // its lowest four bits, `a` gives at most 15.
  add_product(hn::CLMulLower(hn::Set(d, a % 16), hn::Set(d, b)), sum);
  a -= a % 16;
#endif
  add_product(hn::CLMulLower(hn::Set(d, a), hn::Set(d, b)), sum);
#endif
}

template <typename Lane>
struct FlipPowers {
  static constexpr size_t kColumns = 64;
  static constexpr int kLaneBits = 8 * sizeof(Lane);

  FlipPowers() {
    const uint64_t row_step = gf64::power_of_x(-kLaneBits * int{kColumns});
    uint64_t power = gf64::kOne;
    for (uint64_t& row : rows) row = std::exchange(power, gf64::multiply(power, row_step));
    // Each of the two reflected products gains an x, and the closing CRC gains x^64.
    const uint64_t column_step = gf64::power_of_x(-kLaneBits);
    power = gf64::power_of_x(-66);
    for (Product& column : columns) {
      column.halves = {gf64::shift_bytes(power, 8), power};
      power = gf64::multiply(power, column_step);
    }
  }

  std::array<uint64_t, kChunkBytes / sizeof(Lane) / kColumns> rows;
  std::array<Product, kColumns> columns;
};

template <typename Lane>
uint64_t crc_of_flips(size_t chunk_bytes, std::span<const uint32_t> lanes, const uint32_t* flips) {
  constexpr size_t kColumns = FlipPowers<Lane>::kColumns;
  static const FlipPowers<Lane> powers;
  if (lanes.empty()) return 0;
  std::array<Product, kColumns> sums{};
  size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::FixedTag<uint64_t, 2> d;
  for (; i + 2 <= lanes.size(); i += 2) {
    const auto both = hn::PromoteTo(d, hn::LoadU(hn::FixedTag<uint32_t, 2>(), flips + i));
    const size_t first = lanes[i];
    const size_t second = lanes[i + 1];
    add_product(hn::CLMulLower(both, hn::Set(d, powers.rows[first / kColumns])),
                sums[first % kColumns]);
    add_product(hn::CLMulUpper(both, hn::Set(d, powers.rows[second / kColumns])),
                sums[second % kColumns]);
  }
#endif
  for (; i < lanes.size(); ++i) {
    add_carryless_product(flips[i], powers.rows[lanes[i] / kColumns], sums[lanes[i] % kColumns]);
  }
  Product total{};
  for (size_t column = 0; column < kColumns; ++column) {
    add_carryless_product(sums[column].halves[0], powers.columns[column].halves[0], total);
    add_carryless_product(sums[column].halves[1], powers.columns[column].halves[1], total);
  }
  // The complements undo those that crc64 applies, and leave the bare remainder.
  const ByteView bytes(reinterpret_cast<const uint8_t*>(total.halves.data()), sizeof(total));
  return gf64::shift_bytes(~crc64(bytes, ~uint64_t{0}), chunk_bytes);
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
