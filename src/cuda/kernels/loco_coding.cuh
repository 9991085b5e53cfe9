#pragma once

#include "loco_tiles.cuh"

// Writes and reads the blocks of LoCo's messages, with the bytes of loco/coding-inl.h. Each lane is
// one rANS coder, and a vote of the warp tells it which word of the shared string is its own.
namespace pulse::cuda {

constexpr uint32_t kChanceWidth = 12;
constexpr uint32_t kAllSlots = 1 << kChanceWidth;
constexpr uint32_t kOctaveCount = 256;
constexpr uint32_t kSentMark = kClassCount;

__device__ __forceinline__ uint32_t lanes_that(bool holds) { return __ballot_sync(~0U, holds); }
__device__ __forceinline__ uint32_t count_before_own(uint32_t lanes) {
  return __popc(lanes & ((1U << threadIdx.x) - 1));
}

__device__ __forceinline__ uint32_t class_of_theta(float theta) {
  const uint32_t exponent = max(magnitude_bits(theta) >> 23, uint32_t{kLocoLowestExponent});
  return min(exponent - kLocoLowestExponent, kClassCount - 1);
}

// Writes backwards from the end of `words`, or with null only counts.
struct LaneWriter {
  uint16_t* end;
  uint32_t written = 0;
  uint32_t state = kLocoMinState;

  __device__ __forceinline__ void put(uint32_t start, uint32_t share) {
    const bool spills = state >> (31 - kChanceWidth) >= share;
    const uint32_t spilling = lanes_that(spills);
    written += __popc(spilling);
    if (spills) {
      if (end != nullptr) (end - written)[count_before_own(spilling)] = state & 0xFFFF;
      state >>= 16;
    }
    state = (state / share << kChanceWidth) + state % share + start;
  }

  __device__ __forceinline__ void put_answer(bool yes, uint32_t chance) {
    put(yes ? 0 : chance, yes ? chance : kAllSlots - chance);
  }

  __device__ __forceinline__ void put_bits(bool busy, uint32_t bits, uint32_t count) {
    put(busy ? bits << (kChanceWidth - count) & (kAllSlots - 1) : 0,
        busy ? kAllSlots >> count : kAllSlots);
  }
};

// Any words are safe to read.
struct LaneReader {
  const uint16_t* words;
  uint32_t word_count;
  uint32_t state;
  uint32_t read = 0;

  __device__ __forceinline__ void pass(uint32_t start, uint32_t share) {
    state = (state >> kChanceWidth) * share + state % kAllSlots - start;
    const bool is_low = state < kLocoMinState;
    const uint32_t filling = lanes_that(is_low);
    const uint32_t own = read + count_before_own(filling);
    if (is_low) state = state << 16 | (own < word_count ? words[own] : 0);
    read += __popc(filling);
  }

  __device__ __forceinline__ bool get_answer(uint32_t chance) {
    const bool yes = state % kAllSlots < chance;
    pass(yes ? 0 : chance, yes ? chance : kAllSlots - chance);
    return yes;
  }

  __device__ __forceinline__ uint32_t get_bits(bool busy, uint32_t count) {
    const uint32_t bits = busy ? state % kAllSlots >> (kChanceWidth - count) : 0;
    pass(bits << (kChanceWidth - count), busy ? kAllSlots >> count : kAllSlots);
    return bits;
  }
};

// `place` is -1 in an idle lane.
__device__ __forceinline__ uint32_t chance_of_further(const uint16_t* numbers, int level,
                                                      int place) {
  if (place < level) return 0;
  return level < static_cast<int>(kLocoLevels) ? numbers[2 + level] : kLocoLateChance;
}

__device__ __forceinline__ uint16_t chance_among(uint32_t yes, uint32_t all) {
  return min(max((2 * yes + 1) * (kAllSlots / 2) / (all + 1), 1U), kAllSlots - 1);
}

// As loco/block_code.cpp chooses it. `counts` has room for the octaves and marks of each class.
__device__ __forceinline__ void choose_block_code(const LocoBlockItem& block,
                                                  const LocoArrays& arrays, uint32_t* counts,
                                                  uint16_t* code) {
  constexpr uint32_t kOctaveCounts = kClassCount * kOctaveCount;
  for (uint32_t i = threadIdx.x; i < kOctaveCounts + 2 * kClassCount; i += kLocoThreads) {
    counts[i] = 0;
  }
  __syncthreads();
  uint32_t* const marks = counts + kOctaveCounts;
  uint32_t weights_before = 0;
  uint32_t entries_before = 0;
  for (uint32_t number = block.first_tile; number < block.first_tile + block.tiles; ++number) {
    const LocoTile tile = at<const LocoTile>(arrays.tiles)[number];
    const uint32_t threshold = at<const LocoTileReport>(arrays.reports)[number].threshold;
    const float* theta = at<const float>(arrays.theta) + tile.start;
    const float* values = at<const float>(arrays.values + tile.start * sizeof(float));
    for (uint32_t i = threadIdx.x; i < tile.padded; i += kLocoThreads) {
      const uint32_t magnitude = magnitude_bits(values[i]);
      const uint32_t sending = lanes_that(magnitude != 0);
      if ((weights_before + i) % block.weight_stride == 0) {
        atomicAdd(&marks[class_of_theta(theta[i]) + (magnitude != 0 ? kSentMark : 0)], 1U);
      }
      if (magnitude != 0 &&
          (entries_before + count_before_own(sending)) % block.entry_stride == 0) {
        const uint32_t octave = ((magnitude - threshold) >> 23) % kOctaveCount;
        atomicAdd(&counts[class_of_theta(theta[i]) * kOctaveCount + octave], 1U);
      }
      entries_before += __popc(sending);
    }
    weights_before += tile.padded;
  }
  __syncthreads();
  if (threadIdx.x >= kClassCount) return;
  const uint32_t* octaves = counts + threadIdx.x * kOctaveCount;
  uint16_t* numbers = code + threadIdx.x * kLocoClassNumbers;
  uint32_t usual = 0;
  uint32_t left = 0;
  for (uint32_t octave = 0; octave < kOctaveCount; ++octave) {
    if (octaves[octave] > octaves[usual]) usual = octave;
    left += octaves[octave];
  }
  const uint32_t sent = marks[kSentMark + threadIdx.x];
  numbers[0] = chance_among(sent, sent + marks[threadIdx.x]);
  numbers[1] = usual;
  for (uint32_t level = 0; level < kLocoLevels; ++level) {
    const uint32_t octave = level % 2 == 0 ? usual + level / 2 : usual - (level + 1) / 2;
    const uint32_t further = left - octaves[octave % kOctaveCount];
    numbers[2 + level] = chance_among(further, left);
    left = further;
  }
}

// Backwards: the sign and mantissa of `value`, which is less the threshold, and then its octave.
__device__ __forceinline__ void write_value_row(LaneWriter& out, const uint16_t* numbers, bool busy,
                                                uint32_t value, uint32_t value_bits) {
  const uint32_t raw = (value & 0x7FFFFF) >> (24 - value_bits) << 1 | value >> 31;
  if (value_bits > kChanceWidth) out.put_bits(busy, raw >> kChanceWidth, value_bits - kChanceWidth);
  out.put_bits(busy, raw, min(value_bits, uint32_t{kChanceWidth}));
  const int offset = static_cast<int>(((value >> 23) - numbers[1] + 128) % kOctaveCount) - 128;
  const int place = !busy ? -1 : (offset >= 0 ? 2 * offset : -2 * offset - 1);
  int level = 0;
  while (lanes_that(place > level) != 0) ++level;
  for (; level >= 0; --level) {
    out.put_answer(place > level, chance_of_further(numbers, level, place));
  }
}

__device__ __forceinline__ uint32_t read_value_row(LaneReader& in, const uint16_t* numbers,
                                                   bool busy, uint32_t value_bits) {
  int place = busy ? 0 : -1;
  for (int level = 0; level < static_cast<int>(kOctaveCount); ++level) {
    const bool yes = in.get_answer(chance_of_further(numbers, level, place));
    place += yes;
    if (lanes_that(yes) == 0) break;
  }
  uint32_t raw = in.get_bits(busy, min(value_bits, uint32_t{kChanceWidth}));
  if (value_bits > kChanceWidth)
    raw |= in.get_bits(busy, value_bits - kChanceWidth) << kChanceWidth;
  const uint32_t octave = (numbers[1] + (place >> 1 ^ -(place & 1))) & (kOctaveCount - 1);
  return octave << 23 | raw >> 1 << (24 - value_bits) | raw << 31;
}

extern "C" __global__ void __launch_bounds__(kLocoThreads) loco_write(Launch launch) {
  __shared__ uint16_t code[kClassCount * kLocoClassNumbers];
  __shared__ uint8_t marks[kLocoTileWeights];
  const LocoBlockItem& block = at<const LocoBlockItem>(launch.items)[blockIdx.x];
  const LocoArrays arrays = *at<const LocoArrays>(launch.extra);
  const Address own_list = launch.lists + blockIdx.x * kLocoListBytes;
  constexpr uint32_t kNumbers = kClassCount * kLocoClassNumbers;
  if (block.words == 0) {
    choose_block_code(block, arrays, at<uint32_t>(own_list), code);
  } else {
    for (uint32_t i = threadIdx.x; i < kNumbers; i += kLocoThreads) code[i] = block.coded.code[i];
  }

  uint16_t* const sent = at<uint16_t>(own_list);
  LaneWriter out{block.words == 0 ? nullptr : at<uint16_t>(block.words) + block.coded.words};
  for (uint32_t number = block.first_tile + block.tiles; number-- != block.first_tile;) {
    const LocoTile tile = at<const LocoTile>(arrays.tiles)[number];
    const uint32_t threshold = at<const LocoTileReport>(arrays.reports)[number].threshold;
    const float* theta = at<const float>(arrays.theta) + tile.start;
    const float* values = at<const float>(arrays.values + tile.start * sizeof(float));
    __syncthreads();
    // These loads depend on nothing, so several are in flight at once.
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < tile.padded; i += kLocoThreads) {
      marks[i] = class_of_theta(theta[i]) + (magnitude_bits(values[i]) != 0 ? kSentMark : 0);
    }
    uint32_t entries = 0;
    for (uint32_t i = threadIdx.x; i < tile.padded; i += kLocoThreads) {
      const uint32_t sending = lanes_that(marks[i] >= kSentMark);
      if (marks[i] >= kSentMark) sent[entries + count_before_own(sending)] = i;
      entries += __popc(sending);
    }
    __syncthreads();
    for (uint32_t row = (entries + kLocoThreads - 1) / kLocoThreads; row-- != 0;) {
      const uint32_t entry = row * kLocoThreads + threadIdx.x;
      const uint32_t i = entry < entries ? sent[entry] : 0;
      write_value_row(out, code + marks[i] % kClassCount * kLocoClassNumbers, entry < entries,
                      __float_as_uint(values[i]) - threshold, arrays.value_bits);
    }
    for (uint32_t row = tile.padded / kLocoThreads; row-- != 0;) {
      const uint32_t mark = marks[row * kLocoThreads + threadIdx.x];
      out.put_answer(mark >= kSentMark, code[mark % kClassCount * kLocoClassNumbers]);
    }
  }
  LocoCoded& result = at<LocoCoded>(launch.results)[blockIdx.x];
  for (uint32_t i = threadIdx.x; i < kNumbers; i += kLocoThreads) result.code[i] = code[i];
  result.coders[threadIdx.x] = out.state;
  if (threadIdx.x == 0) result.words = out.written;
}

// Adds the block's values to those of the arrays, if there are any.
extern "C" __global__ void __launch_bounds__(kLocoThreads) loco_read(Launch launch) {
  __shared__ uint16_t code[kClassCount * kLocoClassNumbers];
  __shared__ uint8_t classes[kLocoTileWeights];
  const LocoBlockItem& block = at<const LocoBlockItem>(launch.items)[blockIdx.x];
  const LocoArrays arrays = *at<const LocoArrays>(launch.extra);
  for (uint32_t i = threadIdx.x; i < kClassCount * kLocoClassNumbers; i += kLocoThreads) {
    code[i] = block.coded.code[i];
  }

  uint16_t* const sent = at<uint16_t>(launch.lists + blockIdx.x * kLocoListBytes);
  LaneReader in{at<const uint16_t>(block.words), block.coded.words,
                block.coded.coders[threadIdx.x]};
  bool too_large = false;
  for (uint32_t number = 0; number < block.tiles; ++number) {
    const LocoTile tile = at<const LocoTile>(arrays.tiles)[block.first_tile + number];
    const uint32_t threshold =
        block.thresholds == 0 ? 0 : uint32_t{at<const uint16_t>(block.thresholds)[number]} << 16;
    const float* theta = at<const float>(arrays.theta) + tile.start;
    __syncthreads();
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < tile.padded; i += kLocoThreads) {
      classes[i] = class_of_theta(theta[i]);
    }
    uint32_t entries = 0;
    for (uint32_t i = threadIdx.x; i < tile.padded; i += kLocoThreads) {
      const bool is_sent = in.get_answer(code[classes[i] * kLocoClassNumbers]);
      const uint32_t sending = lanes_that(is_sent);
      if (is_sent) sent[entries + count_before_own(sending)] = i;
      entries += __popc(sending);
    }
    __syncthreads();
    for (uint32_t first = 0; first < entries; first += kLocoThreads) {
      const bool busy = first + threadIdx.x < entries;
      const uint32_t i = busy ? sent[first + threadIdx.x] : 0;
      const uint32_t value =
          read_value_row(in, code + classes[i] * kLocoClassNumbers, busy, arrays.value_bits);
      too_large |= busy && uint64_t{threshold} + (value & kMagnitudeBits) >= kLocoValueLimit;
      if (!busy || arrays.values == 0 || i >= tile.weights) continue;
      float& total = at<float>(arrays.values + tile.start * sizeof(float))[i];
      total = __fadd_rn(total, __uint_as_float(value + threshold));
    }
  }
  const bool fits = lanes_that(in.state != kLocoMinState) == 0 && in.read == in.word_count;
  too_large = lanes_that(too_large) != 0;
  if (threadIdx.x == 0) at<LocoBlockEnd>(launch.results)[blockIdx.x] = {fits, too_large};
}

}  // namespace pulse::cuda
