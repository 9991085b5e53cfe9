#pragma once

#include <array>

#include "base/bytes.h"

// The loops of the Huffman coder. A bitmap has a bit for each byte of a list, low bit first, and is
// never overrun. A list is read and written in whole vectors, so it needs kListSlack bytes after
// it.
namespace pulse::codec {

constexpr size_t kListSlack = 128;
constexpr unsigned kMaxLeafBits = 6;
constexpr unsigned kBandBytes = 12;

using ByteCounts = std::array<uint32_t, 256>;

constexpr size_t bitmap_bytes(size_t count) { return (count + 7) / 8; }

struct ByteMap {
  alignas(64) std::array<uint8_t, 256> to{};
  // Only bytes between these are looked up.
  uint8_t least = UINT8_MAX;
  uint8_t greatest = 0;
};

struct HuffmanKernels {
  // Adds to `counts`. It is fast if nearly all bytes are among the kBandBytes from `first`.
  void (*count_banded)(uint8_t first, ByteView bytes, ByteCounts& counts);
  void (*translate)(const ByteMap& map, ByteView bytes, uint8_t* list);

  // Moves the bytes above `limit` to `high`, marks them, closes up the rest, and returns how many
  // it moved.
  size_t (*partition)(uint8_t limit, MutableByteView list, uint8_t* high, uint8_t* bitmap);
  // Takes the next byte of `high` for each 1, and of `low` for each 0.
  void (*merge)(ByteView bitmap, const uint8_t* low, const uint8_t* high, uint8_t* list);
  size_t (*count_marks)(ByteView bitmap);

  // Writes a bitmap for each of the low `bits` bits of byte - `first`, the top one first.
  void (*slice)(uint8_t first, unsigned bits, ByteView list, uint8_t* bitmaps);
  // Looks up in `symbols`, of which 2^kMaxLeafBits can be read, the numbers that were sliced.
  void (*unslice)(const uint8_t* symbols, unsigned bits, ByteView bitmaps, uint8_t* list);
};

}  // namespace pulse::codec
