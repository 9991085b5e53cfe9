#pragma once

#include <cstdint>

// A library that stands in for the CUDA driver and NVRTC, and runs PULSE's kernels on the host.
//
// It is strict where a real driver would hide a mistake. Work on a stream runs only when the stream
// is waited for. A device address is a host address with a bit set, so that neither side can use
// the other's. Any number names a device, and they share one memory.
namespace stand_in {

constexpr uint64_t kDeviceBit = uint64_t{1} << 62;

[[noreturn]] void misuse(const char* what);

// Makes any host memory a caller's tensor on the device.
inline uint64_t device_address(const void* host) {
  return reinterpret_cast<uint64_t>(host) | kDeviceBit;
}

inline void* host_address(uint64_t device) {
  if ((device & kDeviceBit) == 0) misuse("a host address was given to the device");
  return reinterpret_cast<void*>(device ^ kDeviceBit);
}

// tests/stand_in/__init__.py has the same fields.
struct Counters {
  uint64_t uploaded;  // Bytes.
  uint64_t downloaded;
  uint64_t launches;
  uint64_t transfers;
  uint64_t compiles;
  uint64_t allocated;  // Bytes of the device's memory, now.
  uint64_t pinned;
};

}  // namespace stand_in

extern "C" {
void stand_in_counters(stand_in::Counters* out);
// Ends the three faults below.
void stand_in_mend();
void stand_in_limit_memory(uint64_t free_bytes);
// The kernel of that name then leaves out each launch's first block.
void stand_in_break_kernel(const char* name);
// The function of that name then fails.
void stand_in_break_call(const char* name);
}
