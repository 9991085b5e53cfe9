#pragma once

#include <array>

#include "loco/format.h"

// The loops that are compiled once for each instruction set. All give the same bits: they fuse no
// multiply with an add, and sum in a fixed order. Counts are multiples of kCoders unless noted.
namespace pulse::loco {

struct Gate {
  float gain;
  uint32_t floor;  // The bits of the least magnitude that is sent, or 0.
  unsigned value_bits;
};

struct OuterStep {
  float replicas;
  float lr;
  float momentum;
};

// The chance, in kCertain, that a weight of each class is sent; in bytes, for a vector shuffle.
struct Chances {
  alignas(16) std::array<uint8_t, kClasses> low{};
  alignas(16) std::array<uint8_t, kClasses> high{};

  void set(size_t weight_class, uint32_t chance) {
    low[weight_class] = static_cast<uint8_t>(chance);
    high[weight_class] = static_cast<uint8_t>(chance >> 8);
  }
};

using CoderStates = std::array<int32_t, kCoders>;

// What a block will send. The arrays have room for a vector past their last entry.
struct Selection {
  static constexpr uint8_t kSent = kClasses;

  size_t weights;
  size_t entries;
  std::array<uint8_t, kBlockWeights> marks;  // A weight's class, plus kSent.
  std::array<uint8_t, kBlockWeights + kCoders> classes;
  std::array<uint32_t, kBlockWeights + kCoders> values;  // FP32 bits, less the floor's.
};

struct ValueCode {
  unsigned value_bits;
  uint32_t lowest_octave;
};

// A decoder's place in a block.
struct BlockCursor {
  Chances chances;
  CoderStates coders;
  const uint8_t* words;  // Followed by at least a vector of other bytes.
  size_t word_count;
  size_t words_read;
  ValueCode code;
  const tans::Decoder* tables;  // One for each class.
  codec::BitReader bits{{}};
  std::array<uint32_t, 2> states;
  uint64_t largest;  // The bits of the largest magnitude so far.
};

struct Kernels {
  // Writes theta, as the model's dtype holds it, less the weights; and returns the sum of squares.
  // `count` is any number: `theta` and `move` are padded.
  float (*measure)(const float* theta, Dtype dtype, const uint8_t* weights, size_t count,
                   float* move);
  // Splits s = move + error into `sent` and `kept`, which may be `move` or `error`. Returns the
  // bits of the largest |s|, among which a NaN is larger than any number.
  uint32_t (*split)(const Gate& gate, const float* theta, const float* move, const float* error,
                    size_t count, float* sent, float* kept);
  void (*add)(const uint8_t* values, size_t count, float* total);
  uint32_t (*largest)(const uint8_t* values, size_t count);
  // Leaves `total` zero.
  void (*step)(const OuterStep& step, size_t count, float* total, float* momentum, float* theta);
  // `count` is any number.
  void (*cast)(const float* theta, Dtype dtype, size_t count, uint8_t* weights);

  void (*select)(const float* theta, const float* sent, size_t count, uint32_t floor,
                 Selection& out);
  // Returns how many words it wrote, last first. `words` has room for a vector more.
  size_t (*write_positions)(const Selection& selection, const Chances& chances, CoderStates& coders,
                            uint16_t* words);
  // `tables` has one for each class that has an entry.
  void (*write_values)(const Selection& selection, ValueCode code,
                       const tans::Encoder* const* tables, codec::BackwardBitWriter& out);
  // Reads a tile, and adds its values to `total` unless that is null. Any bytes are safe to read.
  void (*read_tile)(BlockCursor& cursor, const float* theta, size_t count, uint32_t floor,
                    float* total);
};

// For the instruction set that the codecs use.
const Kernels& kernels();

}  // namespace pulse::loco
