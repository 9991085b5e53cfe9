#include "loco/block_code.h"

#include "codec/bits.h"

namespace pulse::loco {
namespace {

uint32_t chance_from(uint32_t yes, uint32_t all) {
  const uint32_t chance = (2 * yes + 1) * (kCertain / 2) / (all + 1);
  return std::clamp<uint32_t>(chance, 1, kCertain - 1);
}

uint8_t octave_at(uint32_t usual, size_t place) {
  return static_cast<uint8_t>(place % 2 == 0 ? usual + place / 2 : usual - (place + 1) / 2);
}

}  // namespace

BlockCode choose_code(const Selection& selection, unsigned value_bits) {
  const auto [weights, entries] = selection.end;
  std::array<uint32_t, size_t{2} * kClasses> marks{};
  for (size_t i = 0; i < weights; i += sample_stride(weights)) ++marks[selection.marks[i]];
  std::array<std::array<uint32_t, kOctaves>, kClasses> octaves{};
  std::array<uint32_t, kClasses> sampled{};
  for (size_t i = 0; i < entries; i += sample_stride(entries)) {
    ++octaves[selection.classes[i]][(selection.values[i] & kMagnitudeMask) >> kMantissaBits];
    ++sampled[selection.classes[i]];
  }

  BlockCode code{.value_bits = value_bits};
  for (size_t c = 0; c < kClasses; ++c) {
    const uint32_t sent = marks[Selection::kSent + c];
    code.sent_chance.set(c, chance_from(sent, sent + marks[c]));
    const auto usual = static_cast<uint32_t>(
        std::max_element(octaves[c].begin(), octaves[c].end()) - octaves[c].begin());
    code.usual_octave.set(c, usual);
    uint32_t left = sampled[c];
    for (size_t level = 0; level < kLevels; ++level) {
      const uint32_t further = left - octaves[c][octave_at(usual, level)];
      code.further_chance[level].set(c, chance_from(further, left));
      left = further;
    }
  }
  return code;
}

Bytes write_code(const BlockCode& code) {
  codec::BitWriter out;
  for (size_t c = 0; c < kClasses; ++c) {
    const auto write = [&](const ByClass& numbers, unsigned bits) {
      out.write(static_cast<uint32_t>(numbers.whole[c]), bits);
    };
    write(code.sent_chance, kChanceBits);
    write(code.usual_octave, kOctaveBits);
    for (const ByClass& chances : code.further_chance) write(chances, kChanceBits);
  }
  return bytes_of(out.view());
}

BlockCode read_code(ByteView bytes, unsigned value_bits) {
  codec::BitReader in(bytes);
  BlockCode code{.value_bits = value_bits};
  for (size_t c = 0; c < kClasses; ++c) {
    code.sent_chance.set(c, in.read(kChanceBits));
    code.usual_octave.set(c, in.read(kOctaveBits));
    for (ByClass& chances : code.further_chance) chances.set(c, in.read(kChanceBits));
  }
  return code;
}

}  // namespace pulse::loco
