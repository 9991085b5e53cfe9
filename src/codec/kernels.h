#pragma once

#include <array>

#include "codec/codec.h"
#include "codec/context_symbols.h"
#include "codec/huffman_kernels.h"
#include "codec/lanes.h"

// The loops that are compiled once for each instruction set. All give the same results.
namespace pulse::codec {

constexpr size_t kWordLanes = 64;
constexpr size_t kBlockWords = 32;
constexpr size_t kBlockLanes = kBlockWords * kWordLanes;
constexpr size_t kMaxBlocks = kChunkBytes / kBlockLanes;

// A number for each lane of a chunk, and room for a kernel to read a little past the last.
using LaneArray = std::array<uint32_t, kChunkBytes + kWordLanes>;
using ClassCounts = std::array<uint32_t, kClasses>;
using ExponentCounts = std::array<uint64_t, 256>;

// The lanes that differ between two chunks, in ascending order.
struct ChangeList {
  size_t count;
  LaneArray lanes;
  LaneArray values;  // The new bits.
  LaneArray flips;   // The old bits XOR the new.
  // Only a scan by class fills the rest.
  LaneArray gaps;  // Unchanged members since the class's last change; the class at kClassShift.
  ClassCounts changes;
  ClassCounts members_left;  // After the class's last change.

  static constexpr unsigned kClassShift = 28;
};

// A mask for each word of a block, in the order of kWordSlots.
using WordMasks = std::array<uint64_t, kBlockWords>;

// The classes of kBlockLanes lanes.
struct alignas(64) ClassBlock {
  // The members of class c are the lanes in both low[c % 4] and high[c / 4].
  std::array<WordMasks, 4> low;
  std::array<WordMasks, 4> high;
  // The members of a class in this block that come before each word.
  std::array<std::array<int16_t, kBlockWords>, kClasses> starts;
};

// Finds the nth member of a class in a chunk.
struct ClassIndex {
  static constexpr size_t kSearchWidth = 16;

  std::array<ClassBlock, kMaxBlocks> blocks;
  // The members of a class that come before each block; INT32_MAX after the last block.
  std::array<std::array<int32_t, kMaxBlocks + kSearchWidth>, kClasses> starts;
  ClassCounts members;
};

struct Kernels {
  // Both return the CRC of `after`.
  uint64_t (*scan)(LaneFormat format, ByteView before, ByteView after, ChangeList& out);
  uint64_t (*scan_by_class)(LaneFormat format, uint32_t window, ByteView before, ByteView after,
                            ChangeList& out);

  // Returns the CRC of `before`.
  uint64_t (*index_classes)(LaneFormat format, uint32_t window, ByteView before, ClassIndex& out);
  // Turns ranks, ascending and under the class's member count, into lanes.
  void (*locate)(const ClassIndex& index, uint32_t lane_class, std::span<uint32_t> ranks);

  // Fills `records` with a scan's changes, sorted by class, and counts their symbols.
  void (*record_changes)(LaneFormat format, const ChangeList& changes, Record* records,
                         ClassStatistics& statistics);
  // Puts the records, last first, in front of the stream.
  void (*write_list)(const ListEncoder& tables, std::span<const Record> records, StreamWriter& out);
  // Reads a class's changes as ranks and signed steps, and returns how many. If the list does not
  // fit the members, it returns more than `members`, but never writes more.
  size_t (*read_list)(const ListDecoder& tables, uint32_t members, StreamReader& in,
                      uint32_t* ranks, uint32_t* steps);

  // What XORing `flips` into `lanes` XORs into the chunk's CRC.
  uint64_t (*crc_of_flips)(unsigned lane_bytes, size_t chunk_bytes, std::span<const uint32_t> lanes,
                           const uint32_t* flips);

  // Planes follow one another, from the lanes' least significant byte up.
  void (*split_planes)(LaneFormat format, ByteView lanes, uint8_t* planes);
  void (*join_planes)(LaneFormat format, const uint8_t* const* planes, MutableByteView lanes);

  // Adds one for each lane, at its exponent field.
  void (*count_exponents)(LaneFormat format, ByteView lanes, ExponentCounts& counts);

  HuffmanKernels huffman;
};

struct SimdTarget {
  int64_t bit;  // Highway's; the lower, the better.
  std::string_view name;
  Kernels kernels;
};

// Those that are compiled in and that this processor runs, best first.
const std::vector<SimdTarget>& simd_targets();

// Switches every thread to the best target that is no better than `name`, as PULSE_SIMD does.
void cap_simd_target(std::string_view name);

const Kernels& kernels();

}  // namespace pulse::codec
