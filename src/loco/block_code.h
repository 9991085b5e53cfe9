#pragma once

#include "loco/kernels.h"

// The chances that a block is coded with: their choice, and their bytes.
namespace pulse::loco {

constexpr size_t kCodeBytes = kClasses * (kOctaveBits + (1 + kLevels) * kChanceBits) / 8;

// It is fitted to a sample, and can code anything.
BlockCode choose_code(const Selection& selection, unsigned value_bits);

Bytes write_code(const BlockCode& code);
// Any kCodeBytes bytes are a code.
BlockCode read_code(ByteView bytes, unsigned value_bits);

}  // namespace pulse::loco
