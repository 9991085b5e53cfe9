#pragma once

#include <array>

#include "codec/class_lists.h"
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

// A number for each lane of a chunk, and room for a kernel to go a little past the last.
using LaneArray = std::array<uint32_t, kChunkBytes + kWordLanes>;
using ExponentCounts = std::array<uint64_t, 256>;

// The lanes that differ between two chunks.
struct ChangeList {
  size_t count;
  LaneArray lanes;
  LaneArray values;  // The new bits.
  LaneArray flips;   // The old bits XOR the new.
};

// Three planes of gaps from the low byte up, then four of values from the top byte down.
constexpr size_t kGapPlanes = 3;
using ChangePlanes = std::array<uint8_t*, kGapPlanes + 4>;

// The classes of kWords words, each of 64 places in the order of lane_at_place.
template <size_t kWords>
struct alignas(64) ClassWords {
  // The members of class c are the places in both low[c % 4] and high[c / 4].
  std::array<std::array<uint64_t, kWords>, 4> low;
  std::array<std::array<uint64_t, kWords>, 4> high;
  // The members of a class that come before each word in its block, or in a scan's batch of blocks.
  std::array<std::array<int16_t, kWords>, kClasses> starts;
};

// Finds the nth member of a class in a chunk.
struct ClassIndex {
  static constexpr size_t kSearchWidth = 4;

  // A block to spare keeps the arrays from lying whole pages apart, in the same sets of the cache.
  ClassWords<(kMaxBlocks + 1) * kBlockWords> words;
  // The members of a class that come before each block; INT32_MAX after the last block.
  std::array<std::array<int32_t, kMaxBlocks + kSearchWidth>, kClasses> starts;
  ClassCounts members;
};

// Whether a pass over a chunk finds it in memory and takes its CRC, or finds it in cache.
enum class Pass : uint8_t { kFirst, kAgain };

struct Kernels {
  // Both return the CRC of `after`. The first lists the lanes in ascending order.
  uint64_t (*scan)(LaneFormat format, ByteView before, ByteView after, ChangeList& out);
  uint64_t (*scan_by_class)(LaneFormat format, uint32_t window, ByteView before, ByteView after,
                            ClassLists& out);

  // Returns the CRC of `before` on a first pass.
  uint64_t (*index_classes)(LaneFormat format, uint32_t window, ByteView before, Pass pass,
                            ClassIndex& out);
  // Turns ranks, ascending and under the class's member count, into places. It spoils a word after
  // them.
  void (*locate)(const ClassIndex& index, uint32_t lane_class, std::span<uint32_t> ranks);

  // Gives the changes class after class, and as `ranks[i + 1]` a number for change i that is its
  // gap and one more than the number before.
  void (*flatten)(const ClassLists& lists, ChangeList& out, LaneArray& ranks);
  // `records` needs room for a word more.
  void (*record_changes)(LaneFormat format, const ChangeList& changes, const LaneArray& ranks,
                         Record* records);
  // Puts the records' directions in front of the stream.
  void (*write_directions)(std::span<const Record> records, BackwardBitWriter& out);
  // Puts the records, last first and with no directions, in front of the stream.
  void (*write_list)(const ListEncoder& tables, std::span<const Record> records, StreamWriter& out);
  // Appends a class's changes, with ranks for lanes and distances less one for values. Fails if the
  // list does not fit the members.
  bool (*read_list)(const ListDecoder& tables, uint32_t members, StreamReader& in, ChangeList& out);
  // Turns places into lanes and distances into new values, with a bit of `downs` for each, and
  // fills in the flips. Fails if a place is padding.
  bool (*take_steps)(LaneFormat format, ByteView before, BitReader downs, ChangeList& changes);

  uint64_t (*crc_from_memory)(ByteView bytes);
  // What XORing `flips` into `lanes` XORs into the chunk's CRC.
  uint64_t (*crc_of_flips)(unsigned lane_bytes, size_t chunk_bytes, std::span<const uint32_t> lanes,
                           const uint32_t* flips);

  // Planes follow one another, from the lanes' least significant byte up.
  void (*split_planes)(LaneFormat format, ByteView lanes, uint8_t* planes);
  void (*join_planes)(LaneFormat format, const uint8_t* const* planes, MutableByteView lanes);
  // Of an ascending list. Each plane needs room for kWordLanes bytes more.
  void (*split_changes)(LaneFormat format, const ChangeList& changes, const ChangePlanes& planes);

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
