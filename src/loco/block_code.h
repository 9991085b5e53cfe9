#pragma once

#include "loco/kernels.h"

// The chances that a block is coded with: their choice, and their bytes.
namespace pulse::loco {

constexpr size_t kCodeBytes = kClasses * (kOctaveBits + (1 + kLevels) * kChanceBits) / 8;

// Samples about 12,000 entries, so that errors in the chances cost about a thousandth of a bit a
// symbol. The stride is odd, so that the sample does not follow one column.
constexpr size_t sample_stride(size_t count) { return count / 12'000 | 1; }

// Fits the chances to a sample of the selection. No chance is 0, so the code can still code any
// value.
BlockCode choose_code(const Selection& selection, unsigned value_bits);

Bytes write_code(const BlockCode& code);
// Cannot fail, since any kCodeBytes bytes are a valid code.
BlockCode read_code(ByteView bytes, unsigned value_bits);

}  // namespace pulse::loco
