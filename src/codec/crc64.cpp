#include "codec/crc64.h"

#include <isa-l/crc64.h>

#include <array>

#include "codec/gf64.h"
#include "codec/kernels.h"

namespace pulse::codec {

namespace {

// Multiplies by one constant, four bits at a time. Every chunk's CRC is shifted several times.
class Multiplier {
 public:
  explicit Multiplier(uint64_t constant = 0) {
    for (size_t bit = 64; bit-- > 0; constant = gf64::times_x(constant)) {
      for (size_t nibble = 0; nibble < 16; ++nibble) {
        if ((nibble >> bit % 4 & 1) != 0) products_[bit / 4][nibble] ^= constant;
      }
    }
  }

  [[nodiscard]] uint64_t times(uint64_t a) const {
    uint64_t product = 0;
    for (const auto& products : products_) product ^= products[std::exchange(a, a >> 4) % 16];
    return product;
  }

 private:
  std::array<std::array<uint64_t, 16>, 16> products_{};
};

}  // namespace

uint64_t gf64::shift_bytes(uint64_t a, uint64_t bytes) {
  static const std::array<Multiplier, 64> kPowers = [] {
    std::array<Multiplier, 64> all;
    uint64_t power = kOne >> 8;
    for (Multiplier& multiplier : all)
      multiplier = Multiplier(std::exchange(power, multiply(power, power)));
    return all;
  }();
  for (; bytes != 0; bytes &= bytes - 1) a = kPowers[std::countr_zero(bytes)].times(a);
  return a;
}

uint64_t crc64(ByteView bytes, uint64_t crc) {
  return bytes.empty() ? crc : crc64_ecma_refl(crc, bytes.data(), bytes.size());
}

uint64_t crc64_from_memory(ByteView bytes) { return kernels().crc_from_memory(bytes); }

uint64_t crc64_combine(uint64_t first, uint64_t second, uint64_t second_bytes) {
  return gf64::shift_bytes(first, second_bytes) ^ second;
}

}  // namespace pulse::codec
