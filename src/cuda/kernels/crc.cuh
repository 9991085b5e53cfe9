#pragma once

#include "memory.cuh"
#include "tally.cuh"

// CRC-64 with no table in the loop, since a GPU has no carry-less multiply and its shared memory
// serves random lookups slowly.
//
// Squaring a binary polynomial P only doubles its exponents, so P(x^1024) is a multiple of P. To
// divide by it, take rows of 1,024 bits for coefficients: that is long division by P in which XOR
// of rows stands for XOR of bits. Each thread of a warp has one word of every row. The remainder,
// which is 64 rows, has the same CRC as all the bytes, and only that goes through a table.
namespace pulse::cuda {

constexpr uint32_t kCrcRows = 64;
constexpr uint32_t kCrcRowBytes = 4 * kCrcThreads;
constexpr uint32_t kCrcRoundBytes = kCrcRows * kCrcRowBytes;
constexpr uint32_t kCrcThreadWords = kCrcThreadBytes / 4;
static_assert(kCrcThreadBytes == 2 * kCrcRowBytes && kCrcRows == 2 * kCrcThreads);

struct CrcMemory {
  uint64_t table[256];
  // The spare word puts the threads' runs in different banks.
  uint32_t remainder[kCrcThreads][kCrcThreadWords + 1];
};

__device__ __forceinline__ uint64_t times_x(uint64_t a) {
  return a >> 1 ^ ((a & 1) != 0 ? kCrcPolynomial : 0);
}

// A row plus what the last 64 rows of the quotient add to it. Row n of those is kept at n % 64.
template <uint32_t kBack = kCrcRows>
__device__ __forceinline__ uint32_t with_carries(uint32_t value, uint32_t row,
                                                 const uint32_t (&quotient)[kCrcRows]) {
  if constexpr ((kCrcPolynomial >> (kBack - 1) & 1) != 0)
    value ^= quotient[(row - kBack) % kCrcRows];
  if constexpr (kBack > 1) return with_carries<kBack - 1>(value, row, quotient);
  return value;
}

// This thread's words of a round that starts at word `first`. Those before the item are zeros,
// which change nothing.
__device__ __forceinline__ void load_round(const uint32_t* words, int first,
                                           uint32_t (&rows)[kCrcRows]) {
  const uint32_t* const own = words + first;
#pragma unroll
  for (int row = 0; row < int{kCrcRows}; ++row) {
    const int offset = row * int{kCrcThreads};
    rows[row] = first < -offset ? 0 : own[offset];
  }
}

// The rounds end with the item's last whole word.
__device__ __forceinline__ void divide(const CrcItem& item, CrcMemory& memory) {
  constexpr int kRoundWords = kCrcRoundBytes / 4;
  const uint32_t* const words = at<const uint32_t>(item.start - item.start % 4);
  const int count = static_cast<int>(item.bytes / 4);
  const int last = count - kRoundWords + static_cast<int>(threadIdx.x);
  uint32_t quotient[kCrcRows] = {};
  uint32_t rows[kCrcRows];
#pragma unroll 1
  for (int before_last = (count - 1) / kRoundWords; before_last > 0; --before_last) {
    load_round(words, last - before_last * kRoundWords, rows);
#pragma unroll
    for (uint32_t row = 0; row < kCrcRows; ++row)
      quotient[row] = with_carries(rows[row], row, quotient);
  }
  // The last round's rows are the remainder, and add nothing to the quotient.
  load_round(words, last, rows);
#pragma unroll
  for (uint32_t row = 0; row < kCrcRows; ++row) {
    memory.remainder[row / 2][row % 2 * kCrcThreads + threadIdx.x] =
        with_carries(rows[row], row, quotient);
    quotient[row] = 0;
  }
}

extern "C" __global__ void __launch_bounds__(kCrcThreads) take_crc(Launch launch) {
  __shared__ CrcMemory memory;
  const CrcItem item = at<const CrcItem>(launch.items)[blockIdx.x];
  for (uint32_t byte = threadIdx.x; byte < 256; byte += kCrcThreads) {
    uint64_t entry = byte;
    for (uint32_t bit = 0; bit < 8; ++bit) entry = times_x(entry);
    memory.table[byte] = entry;
  }
  divide(item, memory);
  __syncthreads();

  uint64_t crc = 0;
#pragma unroll 1
  for (uint32_t word = 0; word < kCrcThreadWords; ++word) {
    crc ^= memory.remainder[threadIdx.x][word];
    for (uint32_t byte = 0; byte < 4; ++byte) crc = crc >> 8 ^ memory.table[crc & 0xFF];
  }
  // Moves this thread's CRC past the later threads' bytes, and adds them all up.
  uint64_t sum = 0;
  uint64_t power = at<const uint64_t>(launch.extra)[kCrcThreads - 1 - threadIdx.x];
  for (; power != 0; power <<= 1, crc = times_x(crc)) sum ^= power >> 63 != 0 ? crc : 0;
  for (uint32_t reach = 1; reach < kCrcThreads; reach *= 2) {
    sum ^= __shfl_xor_sync(kWholeWarp, sum, reach);
  }
  if (threadIdx.x != 0) return;
  for (uint32_t byte = item.bytes / 4 * 4; byte < item.bytes; ++byte) {
    sum = sum >> 8 ^ memory.table[(sum ^ *at<const uint8_t>(item.start + byte)) & 0xFF];
  }
  at<uint64_t>(launch.results)[blockIdx.x] = sum;
}

}  // namespace pulse::cuda
