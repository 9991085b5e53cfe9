#pragma once

#include "memory.cuh"

// Writing into tensors, at any strides.
namespace pulse::cuda {

// Of the byte that is `more` past `location` in row-major order.
__device__ __forceinline__ Address address_of(const Launch& launch, const Location& location,
                                              uint32_t more) {
  uint64_t rest = location.offset + more;
  if (location.strides == Location::kNoStrides) return location.tensor + rest;
  const Strides& strides = at<const Strides>(launch.extra)[location.strides];
  Address address = location.tensor;
#pragma unroll 1
  for (uint32_t axis = 0; axis < strides.axes; ++axis) {
    address += rest % strides.sizes[axis] * strides.steps[axis];
    rest /= strides.sizes[axis];
  }
  return address;
}

// Its lowest set bit is the widest unit in which the location's bytes can be moved.
__device__ __forceinline__ uint64_t alignment_bits(const Launch& launch, const Location& location) {
  if (location.strides == Location::kNoStrides) return location.tensor + location.offset;
  const Strides& strides = at<const Strides>(launch.extra)[location.strides];
  uint64_t bits = location.tensor | location.offset | strides.sizes[0];
  for (uint32_t axis = 1; axis < strides.axes; ++axis) bits |= strides.steps[axis];
  return bits;
}

template <typename Unit>
__device__ __forceinline__ void copy_units(const Launch& launch, const CopyItem& item) {
  constexpr uint32_t kRound = kWriteThreads * sizeof(Unit);
  constexpr uint32_t kLoadsAtOnce = 4;
  const uint32_t whole = item.bytes - item.bytes % sizeof(Unit);
#pragma unroll 1
  for (uint32_t first = threadIdx.x * sizeof(Unit); first < whole; first += kLoadsAtOnce * kRound) {
    Unit units[kLoadsAtOnce] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLoadsAtOnce; ++i) {
      const uint32_t offset = first + i * kRound;
      if (offset < whole) units[i] = *at<const Unit>(address_of(launch, item.from, offset));
    }
#pragma unroll
    for (uint32_t i = 0; i < kLoadsAtOnce; ++i) {
      const uint32_t offset = first + i * kRound;
      if (offset < whole) *at<Unit>(address_of(launch, item.to, offset)) = units[i];
    }
  }
  if (const uint32_t offset = whole + threadIdx.x; offset < item.bytes) {
    *at<uint8_t>(address_of(launch, item.to, offset)) =
        *at<const uint8_t>(address_of(launch, item.from, offset));
  }
}

extern "C" __global__ void __launch_bounds__(kWriteThreads) copy_bytes(Launch launch) {
  const CopyItem item = at<const CopyItem>(launch.items)[blockIdx.x];
  const uint64_t bits = alignment_bits(launch, item.from) | alignment_bits(launch, item.to);
  if (bits % sizeof(Vector) == 0) return copy_units<Vector>(launch, item);
  with_lane_type(bits % 4 == 0 ? 4 : 2 - bits % 2,
                 [&](auto zero) { copy_units<decltype(zero)>(launch, item); });
}

extern "C" __global__ void __launch_bounds__(kWriteThreads) scatter_changes(Launch launch) {
  const ScatterItem item = at<const ScatterItem>(launch.items)[blockIdx.x];
  with_lane_type(item.lane_bytes, [&](auto zero) {
    using Lane = decltype(zero);
#pragma unroll 1
    for (uint32_t n = threadIdx.x; n < item.count; n += kWriteThreads) {
      const Change<Lane> change = at<const Change<Lane>>(item.changes)[n];
      const Address address =
          address_of(launch, item.chunk, (change.lane & kLaneNumberMask) * sizeof(Lane));
      store_lane(address,
                 static_cast<Lane>(change.after + (item.adds ? load_lane<Lane>(address) : 0)));
    }
  });
}

}  // namespace pulse::cuda
