#pragma once

#include "base/bytes.h"
#include "codec/lanes.h"
#include "loco/replica.h"

// The constants of the wire format.
namespace pulse::loco {

using codec::kClasses;

// Symbols go through this many rANS coders in turn, so tensors are padded to a multiple of it.
constexpr size_t kCoders = 32;
// A tile lies in one tensor, has one floor, and is worked on while it is in cache.
constexpr size_t kTileWeights = 8 * kKiB;
// A block of tiles shares its code tables, and is the work of one thread.
constexpr size_t kBlockWeights = 512 * kKiB;
constexpr size_t kWindowBlocks = LocoReplica::kWindowWeights / kBlockWeights;

// Class 0 is |theta| < 2^-14, and class 15 is |theta| >= 1.
constexpr int32_t kLowestExponent = 112;

constexpr int kChanceBits = 12;
constexpr int32_t kCertain = 1 << kChanceBits;
// A coder's state lies in [2^15, 2^31), and moves to and from the message 16 bits at a time.
constexpr int kCoderFloorBits = 15;
constexpr int32_t kCoderFloor = 1 << kCoderFloorBits;

constexpr int kMantissaBits = 23;
constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr uint32_t power_of_two_bits(int power) { return uint32_t(127 + power) << kMantissaBits; }
// With s under 2^50, and so sent values under 2^52, no sum or outer step can overflow.
constexpr uint32_t kMoveLimit = power_of_two_bits(50);
constexpr uint32_t kValueLimit = power_of_two_bits(52);
// A floor that nothing passes.
constexpr uint32_t kOutOfReach = power_of_two_bits(60);

// A value's octave is coded by its place in the order 0, -1, 1, -2... from its class's usual one,
// as a run of yeses. The first few have chances of their own.
constexpr unsigned kOctaveBits = 8;
constexpr uint32_t kOctaves = 1 << kOctaveBits;
constexpr size_t kLevels = 8;
constexpr int32_t kLateChance = kCertain / 4 * 3;

// The low bits of an FP32 magnitude that are not sent.
constexpr unsigned dropped_bits(unsigned value_bits) { return kMantissaBits + 1 - value_bits; }

}  // namespace pulse::loco
