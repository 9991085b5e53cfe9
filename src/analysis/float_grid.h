#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "pulse/tensor.h"

namespace pulse {

// The values of a float format from zero up. A value's code is its bits without the sign.
struct FloatGrid {
  int mantissa_bits;
  int least_exponent;  // Of a normal value.
  uint32_t top_code;   // Of the largest finite value.

  // Rounds to the nearest, ties to even. Gives top_code + 1 for a size that is out of range.
  [[nodiscard]] uint32_t code_of(double size) const {
    const int exponent =
        std::max(static_cast<int>(std::bit_cast<uint64_t>(size) >> 52) - 1023, least_exponent);
    // The last bit of this number is one step of the grid, so adding it does the rounding.
    const double shifter = power_of_two(exponent - mantissa_bits + 52);
    const uint64_t steps =
        std::bit_cast<uint64_t>(size + shifter) - std::bit_cast<uint64_t>(shifter);
    const uint64_t binades = exponent - least_exponent;
    return static_cast<uint32_t>(
        std::min<uint64_t>((binades << mantissa_bits) + steps, top_code + 1));
  }

  [[nodiscard]] double value_of(uint32_t code) const {
    const uint32_t binades = std::max(code >> mantissa_bits, 1U) - 1;
    return (code - (binades << mantissa_bits)) *
           power_of_two(least_exponent + static_cast<int>(binades) - mantissa_bits);
  }

  // Whether a step up and a step down both round back to the same bits. The gap below a value is
  // never wider than the one above. Zero never qualifies, since a step down changes its sign.
  [[nodiscard]] bool absorbs(uint32_t code, double step) const {
    if (code == 0 || code > top_code) return false;
    const double half_gap = (value_of(code) - value_of(code - 1)) / 2;
    return step < half_gap || (step == half_gap && code % 2 == 0);
  }

  // The width of the range that rounds to a code.
  [[nodiscard]] double cell_width(uint32_t code) const {
    return (value_of(code + 1) - value_of(std::max(code, 1U) - 1)) / 2;
  }

  static double power_of_two(int exponent) {
    return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
  }
};

constexpr FloatGrid kBf16Grid{7, -126, 0x7F7F};
constexpr FloatGrid kF16Grid{10, -14, 0x7BFF};
constexpr FloatGrid kE4M3Grid{3, -6, 0x7E};

// As PyTorch casts: to the nearest, ties to even, and one NaN for all.
constexpr uint16_t bf16_of(uint32_t float_bits) {
  const uint32_t rounded = float_bits + 0x7FFF + (float_bits >> 16 & 1);
  return (float_bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : static_cast<uint16_t>(rounded >> 16);
}

}  // namespace pulse
