#pragma once

#include <array>

#include "codec/bits.h"
#include "codec/lanes.h"
#include "codec/tans.h"

// How the context codec splits a number into an entropy-coded symbol and raw bits.
namespace pulse::codec {

constexpr size_t kGapSymbols = 37;

constexpr unsigned gap_raw_bits(uint32_t symbol) { return std::max(symbol / 2, 1U) - 1; }

// A gap's symbol is its bit length and the bit after its first.
constexpr uint32_t gap_symbol(uint32_t gap) {
  const unsigned raw_bits = bit_length(gap | 2) - 2;
  return 2 * raw_bits + (gap >> raw_bits);
}

// The least gap of each symbol.
constexpr std::array<uint32_t, kGapSymbols> kGapBases = [] {
  std::array<uint32_t, kGapSymbols> bases{};
  for (uint32_t symbol = 1; symbol < kGapSymbols; ++symbol) {
    bases[symbol] = bases[symbol - 1] + (1U << gap_raw_bits(symbol - 1));
  }
  return bases;
}();

// Ends a list that has members left: the first symbol whose every gap is too long for them.
constexpr uint32_t end_symbol(uint32_t members_left) { return gap_symbol(members_left - 1) + 1; }

// A distance's symbol is its bit length less one. Its raw bits are the sign, then the lower bits.
constexpr unsigned distance_raw_bits(uint32_t symbol) { return symbol + 1; }

// Maps a lane to a two's complement number that ascends with its value, and back.
template <typename Lane>
constexpr Lane reorder(Lane lane, bool sign_magnitude) {
  constexpr unsigned kTop = 8 * sizeof(Lane) - 1;
  const uint32_t magnitude_mask = sign_magnitude ? (1U << kTop) - 1 : 0;
  return static_cast<Lane>(lane ^ ((0U - (lane >> kTop)) & magnitude_mask));
}

// A change, ready to be coded.
struct Record {
  uint32_t distance_raw;
  uint16_t gap_raw;  // A gap is under 2^18, and its symbol holds the top two bits.
  uint8_t gap_symbol;
  uint8_t distance_symbol;
};

// A class has a code for its gaps and another for its distances.
template <typename T>
struct CodePair {
  T gaps;
  T distances;
};
using ListEncoder = CodePair<tans::Encoder>;
using ListDecoder = CodePair<tans::Decoder>;
using Statistics = CodePair<tans::Histogram>;
using ClassStatistics = std::array<Statistics, kClasses>;

struct StreamWriter {
  BackwardBitWriter bits;
  CodePair<uint32_t> states{tans::kStates, tans::kStates};
};

struct StreamReader {
  BitReader bits;
  CodePair<uint32_t> states;
};

}  // namespace pulse::codec
