#pragma once

#include "codec/huffman_kernels.h"

// A prefix code for bytes: how one is chosen, and how it is stored.
namespace pulse::codec {

constexpr unsigned kMaxCodeLength = 15;

// The bytes that differ from `fixed` only in the bits of `varying`.
struct Alphabet {
  uint8_t varying = 0;
  uint8_t fixed = 0;

  // The smallest that has all of `bytes`, which is not empty.
  static Alphabet of(ByteView bytes);
  [[nodiscard]] unsigned bits() const { return static_cast<unsigned>(std::popcount(varying)); }
  [[nodiscard]] bool has(unsigned byte) const { return (byte & ~unsigned{varying}) == fixed; }
};

// Always complete, unless the alphabet has one byte, which then takes no bits.
struct HuffmanCode {
  Alphabet alphabet;
  std::array<uint8_t, 256> lengths{};  // 0 for a byte with no code.

  // Every byte of the alphabet has the same length.
  static HuffmanCode flat(Alphabet alphabet);
  // At least two bytes have a count.
  static HuffmanCode fit(Alphabet alphabet, const ByteCounts& counts);

  static HuffmanCode read(ByteReader& in);
  // Returns the end of what it wrote, which is at most kMaxBytes.
  uint8_t* write(uint8_t* out) const;
  static constexpr size_t kMaxBytes = 2 + 256;
};

}  // namespace pulse::codec
