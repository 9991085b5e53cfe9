#pragma once

#include "loco_arguments.h"
#include "write.cuh"

// LoCo's gate, error feedback, rounding and outer step, with the bits of loco/arithmetic-inl.h. The
// intrinsics keep the compiler from fusing a multiplication with an addition.
namespace pulse::cuda {

constexpr uint32_t kMagnitudeBits = 0x7FFFFFFF;

__device__ __forceinline__ uint32_t magnitude_bits(float value) {
  return __float_as_uint(value) & kMagnitudeBits;
}

__device__ __forceinline__ float with_sign_of(float value, uint32_t magnitude) {
  return __uint_as_float(magnitude | (__float_as_uint(value) & ~kMagnitudeBits));
}

__device__ __forceinline__ float nearest_bf16(float value) {
  const uint32_t bits = __float_as_uint(value);
  // A GPU's NaN has all its low bits set, which would carry into the sign.
  if ((bits & kMagnitudeBits) > 0x7F800000) return __uint_as_float(0x7FC00000);
  return __uint_as_float((bits + (bits >> 16 & 1) + 0x7FFF) & 0xFFFF0000);
}

// One tile of the model's own weights, which have no padding.
struct TileWeights {
  const Launch& launch;
  Location location;
  uint32_t width;
  uint32_t count;

  __device__ __forceinline__ float held(float theta) const {
    return width == 2 ? nearest_bf16(theta) : theta;
  }

  __device__ __forceinline__ float move(uint32_t i, float theta) const {
    if (i >= count) return 0;
    const Address address = address_of(launch, location, i * width);
    const uint32_t bits =
        width == 2 ? uint32_t{load_lane<uint16_t>(address)} << 16 : load_lane<uint32_t>(address);
    return __fsub_rn(held(theta), __uint_as_float(bits));
  }

  __device__ __forceinline__ void store(uint32_t i, float value) const {
    if (i >= count) return;
    const Address address = address_of(launch, location, i * width);
    const uint32_t bits = __float_as_uint(held(value));
    if (width == 2) return store_lane(address, static_cast<uint16_t>(bits >> 16));
    store_lane(address, bits);
  }
};

// Every lane gets all lanes' values folded, from the first to the last.
template <typename Value, typename Fold>
__device__ __forceinline__ Value fold_lanes(uint32_t* shared, Value own, const Fold& fold) {
  Value* values = reinterpret_cast<Value*>(shared);
  __syncthreads();
  values[threadIdx.x] = own;
  __syncthreads();
  Value all = 0;
  for (uint32_t lane = 0; lane < kLocoThreads; ++lane) all = fold(all, values[lane]);
  return all;
}

__device__ __forceinline__ float sum_of_lanes(uint32_t* shared, float own) {
  return fold_lanes(shared, own, [](float sum, float next) { return __fadd_rn(sum, next); });
}

__device__ __forceinline__ uint32_t tile_threshold(float floor, float squares, uint32_t weights) {
  if (floor == 0) return 0;
  if (squares == 0) return kLocoUnreachable;
  const float size = __fsqrt_rn(__fdiv_rn(squares, static_cast<float>(weights)));
  const uint32_t bits = __float_as_uint(__fmul_rn(floor, size)) & 0xFFFF0000;
  return min(max(bits, uint32_t{kLocoLeastThreshold}), uint32_t{kLocoUnreachable});
}

__device__ __forceinline__ float gated(float theta, float s, float gain, uint32_t threshold,
                                       uint32_t spacing) {
  const uint32_t magnitude = magnitude_bits(s);
  const bool unseen = nearest_bf16(theta) == nearest_bf16(__fsub_rn(theta, __fmul_rn(gain, s)));
  if (unseen || (threshold != 0 && magnitude < threshold - (1U << 23))) return 0;
  const uint32_t above = (max(magnitude, threshold) - threshold + spacing / 2) & ~(spacing - 1);
  return __fadd_rn(0.0F, with_sign_of(s, above + threshold));
}

__device__ __forceinline__ float rounded_randomly(float value, uint32_t threshold, uint32_t spacing,
                                                  uint32_t number) {
  number = (number ^ number >> 16) * 0x9E3779B1;
  number = (number ^ number >> 16) * 0x85EBCA77;
  number = (number ^ number >> 16) * 0xC2B2AE3D;
  const uint32_t magnitude = magnitude_bits(value);
  const bool is_under = magnitude < threshold;
  const uint32_t low = is_under ? 0 : ((magnitude - threshold) & ~(spacing - 1)) + threshold;
  const uint32_t high = is_under ? threshold : low + spacing;
  const float drawn = __fmul_rn(__fmul_rn(static_cast<float>(number >> 8), 0x1p-24F),
                                __fsub_rn(__uint_as_float(high), __uint_as_float(low)));
  const bool is_up = drawn < __fsub_rn(__uint_as_float(magnitude), __uint_as_float(low));
  return __fadd_rn(0.0F, with_sign_of(value, is_up ? high : low));
}

extern "C" __global__ void __launch_bounds__(kLocoThreads) loco_tiles(Launch launch) {
  __shared__ uint32_t shared[kLocoThreads];
  const LocoTilesItem item = *at<const LocoTilesItem>(launch.items);
  const LocoTile tile = at<const LocoTile>(item.arrays.tiles)[blockIdx.y];
  float* const theta = at<float>(item.arrays.theta) + tile.start;
  float* const momentum = at<float>(item.momentum) + tile.start;
  float* const error = at<float>(item.error) + tile.start;
  // The address of a segment's values may lie before their memory, so it is moved on as a number.
  const Address offset = tile.start * sizeof(float);
  float* const values = item.arrays.values ? at<float>(item.arrays.values + offset) : nullptr;
  const uint32_t spacing = 1U << (24 - item.arrays.value_bits);
  const auto each_weight = [&](const auto& action) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < tile.padded; i += kLocoThreads) action(i);
  };
  TileWeights weights{launch, {}, 4, tile.weights};
  if (item.weights != 0) {
    const LocoWeights found = at<const LocoWeights>(item.weights)[tile.slice];
    weights.location = found.slice;
    weights.location.offset += uint64_t{tile.in_slice} * found.weight_bytes;
    weights.width = found.weight_bytes;
  }

  LocoTileReport report{};
  if (item.task == LocoTask::kSplit || item.task == LocoTask::kCommit) {
    float of_s = 0;
    each_weight([&](uint32_t i) {
      const float move = weights.move(i, theta[i]);
      const float s = __fadd_rn(move, error[i]);
      report.squares = __fadd_rn(report.squares, __fmul_rn(move, move));
      of_s = __fadd_rn(of_s, __fmul_rn(s, s));
    });
    report.squares = sum_of_lanes(shared, report.squares);
    of_s = sum_of_lanes(shared, of_s);
    report.threshold =
        tile_threshold(item.floor, item.floor_is_of_s ? of_s : report.squares, tile.weights);
    each_weight([&](uint32_t i) {
      const float s = __fadd_rn(weights.move(i, theta[i]), error[i]);
      const float sent = gated(theta[i], s, item.gain, report.threshold, spacing);
      report.largest = max(report.largest, magnitude_bits(s));
      report.entries += magnitude_bits(sent) != 0;
      if (item.task == LocoTask::kSplit) {
        values[i] = sent;
      } else {
        error[i] = __fsub_rn(s, sent);
        weights.store(i, theta[i]);
      }
    });
  } else if (item.task == LocoTask::kRestart) {
    each_weight([&](uint32_t i) {
      error[i] = 0;
      weights.store(i, theta[i]);
    });
  } else if (item.task == LocoTask::kClear) {
    each_weight([&](uint32_t i) { values[i] = 0; });
  } else if (item.task == LocoTask::kAddDense) {
    each_weight([&](uint32_t i) {
      const float value = at<const float>(item.dense + offset)[i];
      report.largest = max(report.largest, magnitude_bits(value));
      if (values != nullptr && i < tile.weights) values[i] = __fadd_rn(values[i], value);
    });
  } else if (item.task == LocoTask::kRoundMean) {
    each_weight([&](uint32_t i) {
      values[i] = __fdiv_rn(values[i], item.messages);
      report.squares = __fadd_rn(report.squares, __fmul_rn(values[i], values[i]));
    });
    report.squares = sum_of_lanes(shared, report.squares);
    report.threshold = tile_threshold(item.floor, report.squares, tile.weights);
    const uint32_t seed =
        item.seed + __float_as_uint(report.squares) + static_cast<uint32_t>(tile.start);
    each_weight([&](uint32_t i) {
      values[i] = rounded_randomly(values[i], report.threshold, spacing, seed + i);
      report.entries += magnitude_bits(values[i]) != 0;
    });
  } else {
    each_weight([&](uint32_t i) {
      const float mean = __fdiv_rn(values[i], item.messages);
      const float velocity =
          __fadd_rn(item.corrects ? momentum[i] : __fmul_rn(item.decay, momentum[i]), mean);
      const float ahead = __fadd_rn(mean, __fmul_rn(item.decay, item.corrects ? mean : velocity));
      const float stepped = __fsub_rn(theta[i], __fmul_rn(item.lr, ahead));
      weights.store(i, item.keeps_move ? __fsub_rn(weights.held(stepped), weights.move(i, theta[i]))
                                       : stepped);
      theta[i] = stepped;
      momentum[i] = velocity;
    });
  }
  report.largest = fold_lanes(shared, report.largest,
                              [](uint32_t most, uint32_t next) { return max(most, next); });
  report.entries =
      fold_lanes(shared, report.entries, [](uint32_t sum, uint32_t next) { return sum + next; });
  if (threadIdx.x == 0) at<LocoTileReport>(item.arrays.reports)[blockIdx.y] = report;
}

}  // namespace pulse::cuda
