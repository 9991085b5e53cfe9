#include "codec/tans.h"

#include <numeric>

#include "base/fail.h"

namespace pulse::codec::tans {
namespace {

constexpr unsigned kLengthBits = 6;
constexpr int kMaxWeight = 63;

// How many states each symbol gets.
Histogram share_states(const Weights& weights) {
  uint32_t total = 0;
  for (const uint32_t weight : weights) total += weight * weight;
  Histogram shares{};
  for (size_t symbol = 0; symbol < kMaxSymbols; ++symbol) {
    const uint32_t square = uint32_t{weights[symbol]} * weights[symbol];
    if (square != 0) shares[symbol] = std::max(1U, (square * kStates + total / 2) / total);
  }
  uint32_t sum = std::accumulate(shares.begin(), shares.end(), 0U);
  for (; sum > kStates; --sum) --*std::max_element(shares.begin(), shares.end());
  *std::max_element(shares.begin(), shares.end()) += kStates - sum;
  return shares;
}

// The symbol of each state.
std::array<uint8_t, kStates> spread(const Histogram& shares) {
  constexpr uint32_t kStride = 323;  // Odd, so it visits every state.
  std::array<uint8_t, kStates> symbols{};
  uint32_t state = 0;
  for (size_t symbol = 0; symbol < kMaxSymbols; ++symbol) {
    for (uint32_t i = 0; i < shares[symbol]; ++i, state = (state + kStride) % kStates) {
      symbols[state] = static_cast<uint8_t>(symbol);
    }
  }
  return symbols;
}

// 256 * log2(value), straight between powers of two. Integers keep every machine's choices alike.
uint64_t scaled_log2(uint32_t value) {
  const unsigned whole = bit_length(value) - 1;
  return uint64_t{whole} * 256 + (uint64_t{value} << 8 >> whole) - 256;
}

}  // namespace

Weights weigh(const Histogram& histogram) {
  // Finer weights than these cost more to store than they save.
  constexpr uint64_t kLeastUnit = 4;
  constexpr uint64_t kTopWeight = 48;
  const uint64_t most = *std::max_element(histogram.begin(), histogram.end());
  const uint64_t unit = std::max(kLeastUnit, most / (kTopWeight * kTopWeight) + 1);
  Weights weights{};
  for (size_t symbol = 0; symbol < kMaxSymbols; ++symbol) {
    if (histogram[symbol] == 0) continue;
    uint64_t weight = 1;
    while (weight * (weight + 1) * unit < histogram[symbol]) ++weight;
    weights[symbol] = static_cast<uint8_t>(weight);
  }
  return weights;
}

void write_weights(const Weights& weights, BitWriter& out) {
  uint32_t length = kMaxSymbols;
  while (weights[length - 1] == 0) --length;
  out.write(length, kLengthBits);
  int previous = 0;
  for (size_t symbol = 0; symbol < length; ++symbol) {
    out.write_signed(weights[symbol] - std::exchange(previous, weights[symbol]), 0);
  }
}

Weights read_weights(BitReader& in, size_t symbols) {
  const uint32_t length = in.read(kLengthBits);
  if (length > symbols) {
    fail(Code::kCorrupt, "a code table has {} symbols, over the limit of {}", length, symbols);
  }
  Weights weights{};
  int64_t weight = 0;
  for (size_t symbol = 0; symbol < length; ++symbol) {
    weight += in.read_signed(0);
    if (weight < 0 || weight > kMaxWeight)
      fail(Code::kCorrupt, "a code table has a weight out of range");
    weights[symbol] = static_cast<uint8_t>(weight);
  }
  if (weight == 0) fail(Code::kCorrupt, "a code table does not end with a symbol in use");
  return weights;
}

uint64_t entropy_bits(const Histogram& histogram) {
  const uint32_t total = std::accumulate(histogram.begin(), histogram.end(), 0U);
  uint64_t scaled = 0;
  for (const uint32_t count : histogram) {
    if (count != 0) scaled += count * (scaled_log2(total) - scaled_log2(count));
  }
  return scaled / 256;
}

Encoder::Encoder(const Weights& weights) {
  const Histogram shares = share_states(weights);
  Histogram next{};
  uint32_t first = kStates;
  for (size_t symbol = 0; symbol < kMaxSymbols; ++symbol) {
    const uint32_t share = shares[symbol];
    if (share == 0) continue;
    // States from share << most up give `most` bits, and those below give one fewer.
    const unsigned most = kStateBits + 1 - bit_length(share);
    rules_[symbol] = {(most << 16) - (share << most), static_cast<uint16_t>(first - share),
                      static_cast<uint16_t>(raw_bits_of(symbol))};
    next[symbol] = first;
    first += share;
  }
  const auto symbols = spread(shares);
  for (uint32_t state = 0; state < kStates; ++state) {
    states_[next[symbols[state]]++] = static_cast<uint16_t>(kStates + state);
  }
}

Decoder make_decoder(const Weights& weights) {
  Histogram next = share_states(weights);
  const auto symbols = spread(next);
  Decoder steps;
  for (uint32_t state = 0; state < kStates; ++state) {
    const uint8_t symbol = symbols[state];
    const uint32_t number = next[symbol]++;
    const unsigned bits = kStateBits + 1 - bit_length(number);
    steps[state] = {least_of(symbol), static_cast<uint16_t>((number << bits) - kStates),
                    static_cast<uint8_t>(bits), static_cast<uint8_t>(bits + raw_bits_of(symbol))};
  }
  return steps;
}

}  // namespace pulse::codec::tans
