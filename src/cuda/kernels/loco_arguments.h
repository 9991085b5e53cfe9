#pragma once

#include "arguments.h"

// What the host and LoCo's kernels exchange. src/loco has the meaning of each, and checks that
// these constants are its own. A thread block is one warp, whose lanes are the 32 rANS coders.
namespace pulse::cuda {

constexpr uint32_t kLocoThreads = 32;
constexpr uint32_t kLocoTileWeights = 8192;
constexpr uint32_t kLocoLevels = 8;
constexpr uint32_t kLocoLowestExponent = 112;
constexpr uint32_t kLocoLateChance = 3072;
constexpr uint32_t kLocoMinState = 1 << 15;
constexpr uint32_t kLocoLeastThreshold = 27U << 23;
constexpr uint32_t kLocoValueLimit = 179U << 23;
constexpr uint32_t kLocoUnreachable = 187U << 23;

struct LocoTile {
  uint64_t start;  // In the state's arrays.
  uint32_t slice;
  uint32_t in_slice;
  uint32_t weights;
  uint32_t padded;
};

struct LocoWeights {
  Location slice;
  uint32_t weight_bytes;
};

struct LocoTileReport {
  uint32_t threshold;
  uint32_t largest;
  uint32_t entries;
  float squares;
};

enum class LocoTask : uint32_t {
  kSplit,     // Puts what the gate sends into the values.
  kCommit,    // Keeps the rest as the error, and sets the weights to theta.
  kRestart,   // Empties the error, and sets the weights to theta.
  kClear,     // Empties the values.
  kAddDense,  // Adds `dense` to the values, if there are any.
  kRoundMean,
  kStep,
};

// The arrays are addressed by a tile's `start`.
struct LocoArrays {
  Address tiles;    // Of the segment.
  Address reports;  // For each of those.
  Address theta;
  Address values;
  uint32_t value_bits;
};

// The one item of `loco_tiles`, in which block y works on tile y. Its extra is the Strides.
struct LocoTilesItem {
  LocoTask task;
  LocoArrays arrays;
  Address weights;  // LocoWeights for each slice.
  Address momentum;
  Address error;
  Address dense;
  float gain;
  float floor;
  bool floor_is_of_s;
  bool corrects;
  bool keeps_move;
  float messages;
  float lr;
  float decay;
  uint32_t seed;
};

// A class's numbers: the chance of being sent, the usual octave, and a chance for each level.
constexpr uint32_t kLocoClassNumbers = 2 + kLocoLevels;

struct LocoCoded {
  uint16_t code[kClassCount * kLocoClassNumbers];
  uint32_t coders[kLocoThreads];
  uint32_t words;
};

// An item of `loco_write` or `loco_read`, whose extra is a LocoArrays.
//
// With no address for the words, `loco_write` chooses the code and counts the words. Its result is
// a LocoCoded either way. That of `loco_read` is a LocoBlockEnd.
struct LocoBlockItem {
  uint32_t first_tile;
  uint32_t tiles;
  uint32_t weight_stride;  // Of the samples that the code is chosen from.
  uint32_t entry_stride;
  Address thresholds;  // For reading: two bytes for each tile, or 0.
  Address words;
  LocoCoded coded;
};

struct LocoBlockEnd {
  bool fits;
  bool too_large;
};

// Each block of those two kernels has this much of the lists to itself.
constexpr uint32_t kLocoListBytes = 32 << 10;

}  // namespace pulse::cuda
