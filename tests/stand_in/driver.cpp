// The functions of cuda.h and nvrtc.h that PULSE calls.
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "cuda/kernels/arguments.h"
#include "kernels.h"
#include "simt.h"

namespace stand_in {
namespace {

constexpr int kInvalidValue = 1;
constexpr int kOutOfMemory = 2;
constexpr int kNotFound = 500;
constexpr int kUnknown = 999;
constexpr int kRelaxedCapture = 2;
constexpr uint64_t kDeviceBytes = uint64_t{80} << 30;
constexpr std::string_view kElf = "\177ELF";

using Ranges = std::map<const char*, size_t>;
using Stream = std::vector<std::function<void()>>;

struct State {
  std::mutex mutex;
  Counters counters{};
  uint64_t capacity = kDeviceBytes;
  std::string broken_kernel;
  std::string broken_call;
  Ranges allocations;
  Ranges pinned;
  std::map<void*, std::unique_ptr<Stream>> streams;
};

// Never destroyed, since PULSE may free memory as the process ends.
State& state = *new State;
thread_local int contexts_pushed = 0;
thread_local int capture_mode = 0;

// Runs one of the driver's functions that need a context.
template <typename Action>
int serve(std::string_view name, const Action& action) {
  if (contexts_pushed == 0) misuse("no context is current");
  if (capture_mode != kRelaxedCapture) misuse("a call could spoil another thread's graph capture");
  const std::lock_guard lock(state.mutex);
  return name == state.broken_call ? kUnknown : action();
}

// Whether the bytes start in one of the ranges. They must then end in it too.
bool lies_in(const Ranges& ranges, const void* start, size_t bytes) {
  const auto* first = static_cast<const char*>(start);
  auto range = ranges.upper_bound(first);
  if (range == ranges.begin()) return false;
  --range;
  const size_t offset = first - range->first;
  if (offset >= range->second) return false;
  if (bytes > range->second - offset) misuse("a transfer runs past the end of an allocation");
  return true;
}

Stream& stream_of(void* handle) {
  const auto found = state.streams.find(handle);
  if (found == state.streams.end()) misuse("work was put on the default stream, or on none");
  return *found->second;
}

void finish(Stream& stream) {
  for (const std::function<void()>& work : std::exchange(stream, {})) work();
}

char* allocate(Ranges& ranges, uint64_t& total, size_t bytes) {
  auto* start = new (std::align_val_t{256}) char[bytes];
  std::memset(start, 0xCD, bytes);
  ranges[start] = bytes;
  total += bytes;
  return start;
}

int forget(Ranges& ranges, uint64_t& total, void* start, bool frees) {
  const auto found = ranges.find(static_cast<char*>(start));
  if (found == ranges.end()) misuse("memory was given back twice");
  for (const auto& stream : state.streams) finish(*stream.second);
  total -= found->second;
  ranges.erase(found);
  if (frees) operator delete[](start, std::align_val_t{256});
  return 0;
}

}  // namespace

void misuse(const char* what) {
  std::fprintf(stderr, "The stand-in for CUDA was misused: %s.\n", what);
  std::abort();
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

void stand_in_counters(Counters* out) {
  const std::lock_guard lock(state.mutex);
  *out = state.counters;
}

void stand_in_mend() {
  const std::lock_guard lock(state.mutex);
  state.capacity = kDeviceBytes;
  state.broken_kernel = state.broken_call = "";
}

void stand_in_limit_memory(uint64_t free_bytes) {
  const std::lock_guard lock(state.mutex);
  state.capacity = state.counters.allocated + free_bytes;
}

void stand_in_break_kernel(const char* name) {
  const std::lock_guard lock(state.mutex);
  state.broken_kernel = name;
}

void stand_in_break_call(const char* name) {
  const std::lock_guard lock(state.mutex);
  state.broken_call = name;
}

int cuInit(unsigned flags) { return flags == 0 ? 0 : kInvalidValue; }

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "a fault of the stand-in";
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

// An H100.
int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = attribute == 75 ? 9 : 0;
  return attribute == 75 || attribute == 76 ? 0 : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(void** context, int /*device*/) {
  *context = &state;
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  ++contexts_pushed;
  return context == &state ? 0 : kInvalidValue;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = &state;
  return contexts_pushed-- > 0 ? 0 : kInvalidValue;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int cuModuleLoadData(void** module, const void* image) {
  *module = &state;
  return serve(__func__, [&] {
    return std::memcmp(image, kElf.data(), kElf.size()) == 0 ? 0 : kInvalidValue;
  });
}

int cuModuleGetFunction(void** function, void* /*module*/, const char* name) {
  *function = const_cast<Kernel*>(find_kernel(name));
  return serve(__func__, [&] { return *function != nullptr ? 0 : kNotFound; });
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return serve(__func__, [&] {
    *total = kDeviceBytes;
    *free = state.capacity - state.counters.allocated;
    return 0;
  });
}

int cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  return serve(__func__, [&] {
    if (bytes == 0) return kInvalidValue;
    if (state.counters.allocated + bytes > state.capacity) return kOutOfMemory;
    *address = device_address(allocate(state.allocations, state.counters.allocated, bytes));
    return 0;
  });
}

int cuMemFree_v2(uint64_t address) {
  return serve(__func__, [&] {
    return forget(state.allocations, state.counters.allocated, host_address(address), true);
  });
}

int cuMemHostAlloc(void** start, size_t bytes, unsigned /*flags*/) {
  return serve(__func__, [&] {
    *start = allocate(state.pinned, state.counters.pinned, bytes);
    return 0;
  });
}

int cuMemFreeHost(void* start) {
  return serve(__func__, [&] { return forget(state.pinned, state.counters.pinned, start, true); });
}

int cuMemHostRegister_v2(void* start, size_t bytes, unsigned /*flags*/) {
  return serve(__func__, [&] {
    if (lies_in(state.pinned, start, 0)) misuse("memory was pinned twice");
    state.pinned[static_cast<char*>(start)] = bytes;
    state.counters.pinned += bytes;
    return 0;
  });
}

int cuMemHostUnregister(void* start) {
  return serve(__func__, [&] { return forget(state.pinned, state.counters.pinned, start, false); });
}

int cuStreamCreate(void** handle, unsigned flags) {
  if (flags != 1) misuse("a stream would hold up the default stream");
  return serve(__func__, [&] {
    auto stream = std::make_unique<Stream>();
    *handle = stream.get();
    state.streams[*handle] = std::move(stream);
    return 0;
  });
}

int cuStreamDestroy_v2(void* handle) {
  return serve(__func__, [&] {
    if (!stream_of(handle).empty()) misuse("a stream's work was never waited for");
    state.streams.erase(handle);
    return 0;
  });
}

int cuStreamSynchronize(void* handle) {
  return serve(__func__, [&] {
    finish(stream_of(handle));
    return 0;
  });
}

// As with the real driver, memory that is not pinned is read or written before the call returns.
int cuMemcpyHtoDAsync_v2(uint64_t device, const void* from, size_t bytes, void* stream) {
  return serve(__func__, [&] {
    void* const to = host_address(device);
    lies_in(state.allocations, to, bytes);
    if (lies_in(state.pinned, from, bytes)) {
      stream_of(stream).emplace_back([=] { std::memcpy(to, from, bytes); });
    } else {
      stream_of(stream).emplace_back(
          [to, copy = std::string(static_cast<const char*>(from), bytes)] {
            std::memcpy(to, copy.data(), copy.size());
          });
    }
    state.counters.uploaded += bytes;
    ++state.counters.transfers;
    return 0;
  });
}

int cuMemcpyDtoHAsync_v2(void* to, uint64_t device, size_t bytes, void* stream) {
  return serve(__func__, [&] {
    const void* const from = host_address(device);
    lies_in(state.allocations, from, bytes);
    stream_of(stream).emplace_back([=] { std::memcpy(to, from, bytes); });
    if (!lies_in(state.pinned, to, bytes)) finish(stream_of(stream));
    state.counters.downloaded += bytes;
    ++state.counters.transfers;
    return 0;
  });
}

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  const Kernel& kernel = *static_cast<const Kernel*>(function);
  if (grid_x == 0 || grid_x > INT32_MAX || grid_y == 0 || grid_y > UINT16_MAX ||
      threads != kernel.threads || grid_z * block_y * block_z != 1 || shared_bytes != 0 ||
      extra != nullptr) {
    return kInvalidValue;
  }
  return serve(__func__, [&] {
    const unsigned left_out = kernel.name == state.broken_kernel ? 1 : 0;
    stream_of(stream).emplace_back(
        [=, &kernel, launch = *static_cast<pulse::cuda::Launch*>(arguments[0])]() mutable {
          // An earlier launch may have left the right results for that block.
          if (left_out != 0)
            std::memset(host_address(launch.results), 0, sizeof(pulse::cuda::SectionResult));
          // Backwards, since blocks run in no order.
          for (unsigned block = grid_x * grid_y; block-- > left_out;) {
            simt::run_block({block / grid_y, block % grid_y}, threads, kernel.run, &launch);
          }
        });
    ++state.counters.launches;
    return 0;
  });
}

int nvrtcVersion(int* major, int* minor) { return *major = *minor = 0; }
const char* nvrtcGetErrorString(int /*error*/) { return "NVRTC_ERROR_COMPILATION"; }
int nvrtcDestroyProgram(void** /*program*/) { return 0; }

int nvrtcCreateProgram(void** program, const char* /*source*/, const char* /*name*/,
                       int /*headers*/, const char* const* /*texts*/,
                       const char* const* /*names*/) {
  *program = &state;
  return 0;
}

int nvrtcCompileProgram(void* /*program*/, int /*count*/, const char* const* /*options*/) {
  const std::lock_guard lock(state.mutex);
  ++state.counters.compiles;
  return state.broken_call == __func__ ? kUnknown : 0;
}

int nvrtcGetProgramLogSize(void* /*program*/, size_t* bytes) {
  *bytes = 1;
  return 0;
}

int nvrtcGetProgramLog(void* /*program*/, char* log) { return *log = 0; }

int nvrtcGetCUBINSize(void* /*program*/, size_t* bytes) {
  *bytes = kElf.size();
  return 0;
}

int nvrtcGetCUBIN(void* /*program*/, char* code) {
  kElf.copy(code, kElf.size());
  return 0;
}

}  // extern "C"
