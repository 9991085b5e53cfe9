#pragma once

#include "arguments.h"

namespace pulse::cuda {

constexpr uint32_t kWarpThreads = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

// A set of a section's places is a bitmap, of which each thread makes this many words in a row.
constexpr uint32_t kWordPlaces = 32;
constexpr uint32_t kThreadWords = kThreadLanes / kWordPlaces;
constexpr uint32_t kSectionWords = kSectionThreads * kThreadWords;

// One thread's counts of its places in kSets sets, two to a word so that one addition serves both.
template <uint32_t kSets>
struct Counts {
  uint32_t pairs[kSets / 2] = {};

  __device__ __forceinline__ void add(uint32_t set, uint32_t bitmap_word) {
    pairs[set / 2] += static_cast<uint32_t>(__popc(bitmap_word)) << set % 2 * 16;
  }
};

// Running counts of kSets sets, in shared memory, which turn a place into its rank in a set and
// back. `word_of(n)` gives word n of that set's bitmap.
template <uint32_t kSets>
class Tally {
 public:
  // Every thread calls this. It ends with a barrier.
  __device__ __forceinline__ void fill(Counts<kSets> counts) {
    const uint32_t warp = threadIdx.x / kWarpThreads;
    const uint32_t in_warp = threadIdx.x % kWarpThreads;
#pragma unroll
    for (uint32_t pair = 0; pair < kSets / 2; ++pair) {
#pragma unroll
      for (uint32_t reach = 1; reach < kWarpThreads; reach *= 2) {
        const uint32_t earlier = __shfl_up_sync(kWholeWarp, counts.pairs[pair], reach);
        if (in_warp >= reach) counts.pairs[pair] += earlier;
      }
      if (in_warp == kWarpThreads - 1) of_warps_[warp][pair] = counts.pairs[pair];
    }
    __syncthreads();
#pragma unroll
    for (uint32_t pair = 0; pair < kSets / 2; ++pair) {
#pragma unroll
      for (uint32_t other = 0; other + 1 < kWarps; ++other) {
        if (other < warp) counts.pairs[pair] += of_warps_[other][pair];
      }
      before_[pair][threadIdx.x + 1] = counts.pairs[pair];
    }
    if (threadIdx.x < kSets / 2) before_[threadIdx.x][0] = 0;
    __syncthreads();
  }

  __device__ __forceinline__ uint32_t total(uint32_t set) const {
    return before(set, kSectionThreads);
  }

  template <typename WordOf>
  __device__ __forceinline__ uint32_t rank_of(uint32_t set, uint32_t place,
                                              const WordOf& word_of) const {
    const uint32_t thread = place / kThreadLanes;
    const uint32_t last = place / kWordPlaces;
    uint32_t rank = before(set, thread) + __popc(word_of(last) & ((1U << place % kWordPlaces) - 1));
#pragma unroll 1
    for (uint32_t word = thread * kThreadWords; word < last; ++word) rank += __popc(word_of(word));
    return rank;
  }

  // `rank` is below the set's total.
  template <typename WordOf>
  __device__ __forceinline__ uint32_t place_of(uint32_t set, uint32_t rank,
                                               const WordOf& word_of) const {
    uint32_t thread = 0;
#pragma unroll
    for (uint32_t reach = kSectionThreads / 2; reach > 0; reach /= 2) {
      if (before(set, thread + reach) <= rank) thread += reach;
    }
    rank -= before(set, thread);
    uint32_t word = thread * kThreadWords;
    uint32_t bits = word_of(word);
    while (rank >= static_cast<uint32_t>(__popc(bits))) {
      rank -= __popc(bits);
      bits = word_of(++word);
    }
    uint32_t bit = 0;
#pragma unroll
    for (uint32_t reach = kWordPlaces / 2; reach > 0; reach /= 2) {
      if (static_cast<uint32_t>(__popc(bits & ((1U << (bit + reach)) - 1))) <= rank) bit += reach;
    }
    return word * kWordPlaces + bit;
  }

 private:
  static constexpr uint32_t kWarps = kSectionThreads / kWarpThreads;

  // The set's places that earlier threads have.
  __device__ __forceinline__ uint32_t before(uint32_t set, uint32_t thread) const {
    return before_[set / 2][thread] >> set % 2 * 16 & 0xFFFF;
  }

  uint32_t of_warps_[kWarps][kSets / 2];
  uint32_t before_[kSets / 2][kSectionThreads + 1];
};

}  // namespace pulse::cuda
