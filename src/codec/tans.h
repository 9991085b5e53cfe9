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

struct Bits {
  uint32_t value;
  unsigned count;
};

class Encoder {
 public:
  explicit Encoder(const Weights& weights);

  // Moves `state`, which is kStates more than the decoder's, back over `symbol`. Returns the bits
  // that take the decoder forward again.
  Bits encode(uint32_t symbol, uint32_t& state) const {
    const Rule rule = rules_[symbol];
    const unsigned count = (state + rule.count_bias) >> 16;
    const Bits bits{static_cast<uint32_t>(low_bits(state, count)), count};
    state = states_[(state >> count) + rule.offset];
    return bits;
  }

 private:
  struct Rule {
    uint32_t count_bias;
    uint32_t offset;  // Modulo 2^32.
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

Decoder make_decoder(const Weights& weights, unsigned (*raw_bits)(uint32_t symbol));

}  // namespace pulse::codec::tans
