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

// What the last 64 rows of the quotient, of which row n is kept at n % 64, add to this row.
__device__ __forceinline__ uint32_t carried_into(uint32_t row,
                                                 const uint32_t (&quotient)[kCrcRows]) {
  uint32_t sum = 0;
#pragma unroll
  for (uint32_t back = kCrcRows; back > 0; --back) {
    if ((kCrcPolynomial >> (back - 1) & 1) != 0) sum ^= quotient[(row - back) % kCrcRows];
  }
  return sum;
}

// The rounds end with the item's last whole word. The first starts before the item, with zeros that
// change nothing.
__device__ __forceinline__ void divide(const CrcItem& item, CrcMemory& memory) {
  const uint32_t bytes = item.bytes / 4 * 4;
  const uint32_t rounds = max((bytes + kCrcRoundBytes - 1) / kCrcRoundBytes, 1U);
  const uint32_t* const words = at<const uint32_t>(item.start - item.start % 4);
  int first = static_cast<int>(bytes / 4 + threadIdx.x - rounds * kCrcRows * kCrcThreads);
  uint32_t quotient[kCrcRows] = {};
#pragma unroll 1
  for (uint32_t left = rounds; left > 0; --left, first += kCrcRows * kCrcThreads) {
    uint32_t rows[kCrcRows];
#pragma unroll
    for (int row = 0; row < int{kCrcRows}; ++row) {
      const int word = first + row * int{kCrcThreads};
      rows[row] = word < 0 ? 0 : words[word];
    }
    // The last round's rows are the remainder, and add nothing to the quotient.
    const bool is_last = left == 1;
#pragma unroll
    for (uint32_t row = 0; row < kCrcRows; ++row) {
      const uint32_t value = carried_into(row, quotient) ^ rows[row];
      if (is_last) memory.remainder[row / 2][row % 2 * kCrcThreads + threadIdx.x] = value;
      quotient[row] = is_last ? 0 : value;
    }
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
