#pragma once

#include <array>

#include "loco/format.h"

// The loops that are compiled once for each instruction set. All give the same bits: they fuse no
// multiply with an add, and sum in a fixed order. Counts are multiples of kCoders unless noted.
namespace pulse::loco {

struct Gate {
  float gain;
  uint32_t threshold;  // The bits of the least magnitude that is sent, or 0.
  unsigned value_bits;
};

// A tile's part of each array. All are padded to `count`, with zeros.
struct TileInput {
  const float* theta;
  const uint8_t* weights;
  const float* error;
  size_t count;
  bool is_bf16;  // Of the weights.
};

struct Squares {
  float move;
  float s;
};

struct OuterStep {
  float replicas;
  float lr;
  float momentum;
  bool corrects;    // The mean is added to the last step's, so the momentum does not act again.
  bool keeps_move;  // The weights stay as far from the new theta as they were from the old.
};

// A 16-bit number for each class, laid out for each kind of vector shuffle.
struct ByClass {
  alignas(64) std::array<int32_t, kClasses> whole{};
  alignas(16) std::array<uint8_t, kClasses> low{};
  alignas(16) std::array<uint8_t, kClasses> high{};

  void set(size_t weight_class, uint32_t number) {
    whole[weight_class] = static_cast<int32_t>(number);
    low[weight_class] = static_cast<uint8_t>(number);
    high[weight_class] = static_cast<uint8_t>(number >> 8);
  }
};

// How a block is coded. Each chance is a fraction of kCertain.
struct BlockCode {
  ByClass sent_chance;
  ByClass usual_octave;
  std::array<ByClass, kLevels> further_chance;
  unsigned value_bits = 0;
};

using CoderStates = std::array<int32_t, kCoders>;

// What a block will send. The arrays have room for a row past their last entry.
struct Selection {
  static constexpr uint8_t kSent = kClasses;

  struct Place {
    size_t weights = 0;
    size_t entries = 0;
  };

  Place end;
  std::array<uint8_t, kBlockWeights> marks;  // A weight's class, plus kSent.
  std::array<uint8_t, kBlockWeights + kCoders> classes;
  std::array<uint32_t, kBlockWeights + kCoders> values;  // FP32 bits, less the threshold's.
};

// rANS writes backwards, so tiles come last first, and so do the words.
struct WriteCursor {
  // A position, the levels, the longest late run and the raw bits come to 240 bits.
  static constexpr size_t kMostWordsAWeight = 16;

  CoderStates coders;
  uint16_t* words;  // The next to write, with room for a vector more.
};

struct ReadCursor {
  CoderStates coders;
  const uint8_t* words;  // Followed by at least a vector of other bytes.
  size_t word_count;
  size_t words_read;
};

struct Kernels {
  // The move is theta, as the model's dtype holds it, less the weights.
  Squares (*measure)(const TileInput& tile);
  // These two split s = move + error into what is sent and what is kept. They return the bits of
  // the largest |s|, among which a NaN is larger than any number. `kept` may be the error.
  uint32_t (*select)(const Gate& gate, const TileInput& tile, Selection& out);
  uint32_t (*add_own)(const Gate& gate, const TileInput& tile, float* kept, float* total);
  void (*add)(const uint8_t* values, size_t count, float* total);
  uint32_t (*largest)(const uint8_t* values, size_t count);
  // Takes each value up or down to one that the gate sends unchanged, with chances that keep its
  // mean. Value i uses the random number `first + i`.
  void (*round_randomly)(const Gate& gate, uint32_t first, size_t count, float* values);
  void (*cast)(const float* theta, size_t count, bool is_bf16, uint8_t* weights);
  // Casts the new theta into `weights`, and leaves `total` zero.
  void (*step)(const OuterStep& step, size_t count, float* total, float* momentum, float* theta,
               bool is_bf16, uint8_t* weights);

  void (*write_tile)(const BlockCode& code, const Selection& selection, Selection::Place begin,
                     Selection::Place end, WriteCursor& cursor);
  // Adds the tile's values to `total`, unless that is null, and returns the bits of the largest
  // magnitude. Any bytes are safe to read.
  uint64_t (*read_tile)(const BlockCode& code, ReadCursor& cursor, const float* theta, size_t count,
                        uint32_t threshold, float* total);
};

// For the instruction set that the codecs use.
const Kernels& kernels();

}  // namespace pulse::loco
