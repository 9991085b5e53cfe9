#pragma once

#include "arguments.h"

// Reading and writing lanes at any alignment.
namespace pulse::cuda {

template <typename T>
__device__ __forceinline__ T* at(Address address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// Calls `action` with a zero of the unsigned type that is `lane_bytes` wide.
template <typename Action>
__device__ __forceinline__ void with_lane_type(uint32_t lane_bytes, const Action& action) {
  if (lane_bytes == 2) {
    action(uint16_t{});
  } else if (lane_bytes == 1) {
    action(uint8_t{});
  } else {
    action(uint32_t{});
  }
}

template <typename Lane>
__device__ __forceinline__ Lane load_lane(Address address) {
  if (address % sizeof(Lane) == 0) return *at<const Lane>(address);
  uint32_t value = 0;
  for (uint32_t i = 0; i < sizeof(Lane); ++i) value |= uint32_t{at<uint8_t>(address)[i]} << 8 * i;
  return static_cast<Lane>(value);
}

template <typename Lane>
__device__ __forceinline__ void store_lane(Address address, Lane value) {
  if (address % sizeof(Lane) == 0) {
    *at<Lane>(address) = value;
    return;
  }
  for (uint32_t i = 0; i < sizeof(Lane); ++i) at<uint8_t>(address)[i] = value >> 8 * i & 0xFF;
}

constexpr uint32_t kVectorWords = 4;
struct alignas(16) Vector {
  uint32_t words[kVectorWords];
};

// With zeros for what lies past the `bytes` from `start`. It is not inlined, since each of a
// kernel's many loads would carry a copy.
__device__ __noinline__ Vector load_padded_vector(Address start, uint32_t bytes, uint32_t offset) {
  Vector vector = {};
#pragma unroll
  for (uint32_t i = 0; i < sizeof(Vector); ++i) {
    const uint32_t byte = offset + i < bytes ? at<const uint8_t>(start + offset)[i] : 0;
    vector.words[i / 4] |= byte << i % 4 * 8;
  }
  return vector;
}

// With kPlain, the vector is known to be aligned and to lie within the bytes.
template <bool kPlain>
__device__ __forceinline__ Vector load_vector(Address start, uint32_t bytes, uint32_t offset) {
  if constexpr (kPlain) {
    return *at<const Vector>(start + offset);
  } else {
    return load_padded_vector(start, bytes, offset);
  }
}

// Whether a chunk's vectors before byte `end` can be loaded as plain.
__device__ __forceinline__ bool is_plain(const ChunkItem& chunk, uint32_t end) {
  return (chunk.before | chunk.after) % sizeof(Vector) == 0 && end <= chunk.bytes;
}

}  // namespace pulse::cuda
