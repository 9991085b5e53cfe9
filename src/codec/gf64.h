#pragma once

#include <cstdint>

// Polynomials modulo that of CRC-64/XZ, reflected as the CRC is: bit i is the coefficient of
// x^(63 - i).
namespace pulse::codec::gf64 {

constexpr uint64_t kPolynomial = 0xC96C5795D7870F42;
constexpr uint64_t kOne = uint64_t{1} << 63;

constexpr uint64_t times_x(uint64_t a) { return (a >> 1) ^ ((a & 1) != 0 ? kPolynomial : 0); }
constexpr uint64_t over_x(uint64_t a) {
  return (a & kOne) != 0 ? (a ^ kPolynomial) << 1 | 1 : a << 1;
}

constexpr uint64_t multiply(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  for (; b != 0; b <<= 1, a = times_x(a)) product ^= a & (0 - (b >> 63));
  return product;
}

// x^exponent, where a negative exponent divides.
constexpr uint64_t power_of_x(int exponent) {
  uint64_t power = kOne;
  for (uint64_t square = exponent < 0 ? over_x(kOne) : times_x(kOne); exponent != 0;
       exponent /= 2, square = multiply(square, square)) {
    if (exponent % 2 != 0) power = multiply(power, square);
  }
  return power;
}

// a * x^(8 * bytes): what a remainder becomes after that many zero bytes.
uint64_t shift_bytes(uint64_t a, uint64_t bytes);

}  // namespace pulse::codec::gf64
