#pragma once

#include <array>
#include <memory>
#include <optional>

#include "base/bytes.h"
#include "cuda/kernels/arguments.h"
#include "cuda/shared_library.h"

// This folder runs the kernels in kernels/ on NVIDIA GPUs. The driver and NVRTC are loaded at run
// time, so the build needs neither. A Device wraps the driver's calls for one GPU. A Gpu lends each
// thread a Queue, which is a CUDA stream with its buffers. chunks.h, checksums.h and transfers.h
// are the work that a Queue can do.
namespace pulse::cuda {

// The names or paths of the two libraries, as dlopen takes them.
struct Libraries {
  std::string driver;
  std::string nvrtc;
};

// What PULSE uses of cuda.h.
struct Driver {
  using Handle = void*;

  SharedLibrary library;
  Call<unsigned> init{library, "cuInit"};
  Call<int, const char**> describe{library, "cuGetErrorString"};
  Call<int*, int> get_device{library, "cuDeviceGet"};
  Call<int*, int, int> get_attribute{library, "cuDeviceGetAttribute"};
  Call<Handle*, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Call<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  Call<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};
  Call<int*> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
  Call<Handle*, const void*> load_module{library, "cuModuleLoadData"};
  Call<Handle*, Handle, const char*> get_function{library, "cuModuleGetFunction"};
  Call<size_t*, size_t*> memory_info{library, "cuMemGetInfo_v2"};
  Call<Address*, size_t> allocate{library, "cuMemAlloc_v2"};
  Call<Address> free{library, "cuMemFree_v2"};
  Call<void**, size_t, unsigned> allocate_pinned{library, "cuMemHostAlloc"};
  Call<void*> free_pinned{library, "cuMemFreeHost"};
  Call<void*, size_t, unsigned> pin{library, "cuMemHostRegister_v2"};
  Call<void*> unpin{library, "cuMemHostUnregister"};
  Call<Handle*, unsigned> create_stream{library, "cuStreamCreate"};
  Call<Handle> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<Handle> wait{library, "cuStreamSynchronize"};
  Call<Address, const void*, size_t, Handle> upload{library, "cuMemcpyHtoDAsync_v2"};
  Call<void*, Address, size_t, Handle> download{library, "cuMemcpyDtoHAsync_v2"};
  Call<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**,
       void**>
      launch{library, "cuLaunchKernel"};
};

enum class Kernel : uint8_t {
  kScan,
  kCountMembers,
  kTakeSteps,
  kCopy,
  kScatter,
  kCrc,
  kLocoTiles,
  kLocoWrite,
  kLocoRead
};

// Gives something back to the driver when its last copy goes.
using Resource = std::shared_ptr<void>;

struct DeviceMemory {
  Address address = 0;
  Resource owner;
};

// One GPU, in the context that PyTorch uses too, with the kernels loaded. It must outlive all that
// it gives out. Any thread may call, and a failure of the driver throws kIo.
class Device {
 public:
  // Throws if there is no driver or no such device, or the kernels cannot be built for it.
  Device(const Libraries& libraries, int ordinal);

  [[nodiscard]] int ordinal() const { return ordinal_; }
  [[nodiscard]] uint64_t free_bytes() const;

  // These three return nothing if there is not enough memory.
  [[nodiscard]] std::optional<DeviceMemory> allocate(uint64_t bytes) const;
  [[nodiscard]] Resource allocate_pinned(uint64_t bytes) const;
  // Pins the caller's own pages, so that the GPU can copy from them directly.
  [[nodiscard]] Resource pin(MutableByteView pages) const;

  // Makes a CUDA stream that neither waits for the caller's CUDA streams nor holds them up.
  [[nodiscard]] Resource make_stream() const;
  // These three only put work on the stream.
  void upload(const Resource& stream, Address to, ByteView from) const;
  void download(const Resource& stream, MutableByteView to, Address from) const;
  void launch(const Resource& stream, Kernel kernel, uint32_t items, uint32_t sections,
              Launch argument) const;
  void wait(const Resource& stream) const;

 private:
  template <typename... Arguments>
  int attempt(const Call<Arguments...>& function,
              std::type_identity_t<Arguments>... arguments) const;
  template <typename... Arguments>
  void call(const Call<Arguments...>& function, std::type_identity_t<Arguments>... arguments) const;
  void check(int result, const char* function) const;

  Driver driver_;
  int ordinal_;
  Driver::Handle context_ = nullptr;
  std::vector<Driver::Handle> kernels_;
};

}  // namespace pulse::cuda
