#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "stand_in.h"

// The part of CUDA C++ that the kernels use, for the host's compiler. Each thread of a block is a
// fiber, and they take turns in an order that changes at every barrier. This shows races between
// barriers, but nothing of a GPU's ordering of memory or of its speed.
namespace simt {

struct Index {
  uint32_t x = 0;
  uint32_t y = 0;
};

constexpr uint32_t kMaxThreads = 256;

// Runs one block. Only one thread of the host may be in here.
void run_block(Index block, uint32_t threads, void (*kernel)(void*), void* argument);

// Returns how many threads voted.
int block_barrier(bool vote);
uint64_t exchange_in_warp(uint64_t value, uint32_t from_thread);
// A bit for each thread of the warp that voted.
uint32_t vote_in_warp(bool vote);

}  // namespace simt

extern simt::Index threadIdx;
extern simt::Index blockIdx;

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ inline
#define __launch_bounds__(...)
// A section of its own, which is overwritten before each block, as a GPU's may be.
#define __shared__ static __attribute__((section("simt_shared"), unused))

using std::max;
using std::min;

inline void __syncthreads() { simt::block_barrier(false); }
inline int __syncthreads_count(bool vote) { return simt::block_barrier(vote); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }

inline uint32_t __shfl_up_sync(uint32_t /*mask*/, uint32_t value, uint32_t reach) {
  const uint32_t own = threadIdx.x;
  return static_cast<uint32_t>(
      simt::exchange_in_warp(value, own % 32 >= reach ? own - reach : own));
}

inline uint64_t __shfl_xor_sync(uint32_t /*mask*/, uint64_t value, uint32_t bits) {
  return simt::exchange_in_warp(value, threadIdx.x ^ bits);
}

inline uint32_t __ballot_sync(uint32_t /*mask*/, bool vote) { return simt::vote_in_warp(vote); }

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

// A GPU gives every NaN these bits, whatever its operands were. Nothing is fused with the result.
inline float simt_rounded(float value) {
  const volatile float kept = std::isnan(value) ? __uint_as_float(0x7FFFFFFF) : value;
  return kept;
}
inline float __fadd_rn(float left, float right) { return simt_rounded(left + right); }
inline float __fsub_rn(float left, float right) { return simt_rounded(left - right); }
inline float __fmul_rn(float left, float right) { return simt_rounded(left * right); }
inline float __fdiv_rn(float left, float right) { return simt_rounded(left / right); }
inline float __fsqrt_rn(float value) { return simt_rounded(std::sqrt(value)); }

inline uint32_t atomicAdd(uint32_t* sum, uint32_t value) { return (*sum += value) - value; }

inline void* __cvta_global_to_generic(uint64_t address) { return stand_in::host_address(address); }
