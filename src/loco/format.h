#pragma once

#include <array>

#include "base/bytes.h"
#include "codec/lanes.h"
#include "loco/replica.h"

// The constants of the wire format.
namespace pulse::loco {

using codec::kClasses;

// Symbols go through this many rANS coders in turn, so tensors are padded to a multiple of it.
constexpr size_t kCoders = 32;
// A tile lies in one tensor, has one threshold, and is worked on while it is in cache.
constexpr size_t kTileWeights = 8 * kKiB;
// A block of tiles shares its code tables, and is the work of one thread.
constexpr size_t kBlockWeights = 512 * kKiB;
constexpr size_t kSegmentBlocks = LocoReplica::kSegmentWeights / kBlockWeights;

// Class 0 is |theta| < 2^-14, and class 15 is |theta| >= 1.
constexpr int32_t kLowestExponent = 112;

constexpr int kChanceBits = 12;
constexpr int32_t kCertain = 1 << kChanceBits;
// A coder's state lies in [2^15, 2^31), and moves to and from the message 16 bits at a time.
constexpr int kMinCoderStateBits = 15;
constexpr int32_t kMinCoderState = 1 << kMinCoderStateBits;

constexpr int kMantissaBits = 23;
constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr uint32_t power_of_two_bits(int power) { return uint32_t(127 + power) << kMantissaBits; }
// With s under 2^50, and so sent values under 2^52, no sum or outer step can overflow.
constexpr uint32_t kMoveLimit = power_of_two_bits(50);
constexpr uint32_t kValueLimit = power_of_two_bits(52);
constexpr uint32_t kLeastThreshold = power_of_two_bits(-100);
// A threshold that no value reaches.
constexpr uint32_t kUnreachable = power_of_two_bits(60);

// A value's octave is its exponent. It is coded by its offset from the usual octave of its class,
// in the order 0, -1, 1, -2 and so on. Each step in that order is one yes, and a no ends them. The
// first kLevels answers have chances of their own.
constexpr unsigned kOctaveBits = 8;
constexpr uint32_t kOctaves = 1 << kOctaveBits;
constexpr size_t kLevels = 8;
constexpr int32_t kLateChance = kCertain / 4 * 3;

// The floor of a mean, as a share of the moves' floor. Both then cost about the same bytes.
constexpr float kMeanFloorShare = 0.6F;

// Odd numbers with no pattern, for the hash that rounds a mean.
constexpr std::array<uint32_t, 3> kHashFactors{0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};

// What a LocoCoding stands for under a run's options. The first four are as in LocoOptions.
struct Coding {
  bool dense = false;
  float gain = 1;
  unsigned value_bits = 24;
  float floor = 0;
  bool floor_is_of_s = false;  // The floor multiplies the size of s, and not that of the move.
  bool rounds_randomly = false;
};

// The low bits of an FP32 magnitude that are not sent.
constexpr unsigned dropped_bits(unsigned value_bits) { return kMantissaBits + 1 - value_bits; }

}  // namespace pulse::loco
