#pragma once

#include <array>

#include "codec/bits.h"

// Tabled asymmetric numeral systems: an entropy code that costs one lookup a symbol.
namespace pulse::codec::tans {

constexpr unsigned kStateBits = 9;
constexpr uint32_t kStates = 1U << kStateBits;
constexpr size_t kMaxSymbols = 37;

using Histogram = std::array<uint32_t, kMaxSymbols>;

// A table as stored: a symbol's share of the states goes with the square of its weight. Rounding a
// square root costs about the same for every symbol, rare or common.
using Weights = std::array<uint8_t, kMaxSymbols>;

// Needs a symbol that occurs.
Weights weigh(const Histogram& histogram);
void write_weights(const Weights& weights, BitWriter& out);
Weights read_weights(BitReader& in, size_t symbols);

// About what the symbols cost under a table of their own.
uint64_t entropy_bits(const Histogram& histogram);

// How many uncoded bits follow a symbol.
using RawBits = unsigned (*)(uint32_t symbol);

struct Bits {
  uint64_t value;
  unsigned count;
};

class Encoder {
 public:
  Encoder(const Weights& weights, RawBits raw_bits);

  // Moves `state`, which is kStates more than the decoder's, back over `symbol`. Returns the bits
  // that take the decoder forward again, and above them `raw`.
  Bits encode(size_t symbol, uint64_t raw, uint32_t& state) const {
    const Rule& rule = rules_[symbol];
    const unsigned count = (state + rule.count_bias) >> 16;
    const Bits bits{raw << count | low_bits(state, count), count + rule.raw_bits};
    state = states_[static_cast<int32_t>(state >> count) + rule.offset];
    return bits;
  }

 private:
  struct Rule {
    uint32_t count_bias;
    int16_t offset;
    uint16_t raw_bits;
  };
  std::array<Rule, kMaxSymbols> rules_{};
  std::array<uint16_t, kStates> states_{};
};

// In one state: the symbol, then `state_bits` to add to the next state, then the symbol's raw bits.
struct Step {
  uint16_t symbol : 7;
  uint16_t next_state : 9;
  uint8_t state_bits;
  uint8_t all_bits;
};
using Decoder = std::array<Step, kStates>;

Decoder make_decoder(const Weights& weights, RawBits raw_bits);

}  // namespace pulse::codec::tans
