#include "codec/crc64.h"

#include <isa-l/crc64.h>

#include <array>

#include "codec/gf64.h"
#include "codec/kernels.h"

namespace pulse::codec {

uint64_t gf64::shift_bytes(uint64_t a, uint64_t bytes) {
  static constexpr std::array<uint64_t, 64> kPowers = [] {
    std::array<uint64_t, 64> powers{kOne >> 8};
    for (size_t i = 1; i < powers.size(); ++i) powers[i] = multiply(powers[i - 1], powers[i - 1]);
    return powers;
  }();
  for (; bytes != 0; bytes &= bytes - 1) a = multiply(a, kPowers[std::countr_zero(bytes)]);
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
