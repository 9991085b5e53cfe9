#include "cuda/device.h"

#include "cuda/compiler.h"
#include "cuda/kernels/loco_arguments.h"

namespace pulse::cuda {
namespace {

// The values that cuda.h gives these.
constexpr int kOutOfMemory = 2;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kRelaxedCapture = 2;
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kPinnedForEveryDevice = 1;

struct KernelFacts {
  const char* name;
  unsigned threads;
};

// In the order of Kernel.
constexpr std::array<KernelFacts, 9> kKernels{{{"scan_chunks", kSectionThreads},
                                               {"count_members", kSectionThreads},
                                               {"take_steps", kSectionThreads},
                                               {"copy_bytes", kWriteThreads},
                                               {"scatter_changes", kWriteThreads},
                                               {"take_crc", kCrcThreads},
                                               {"loco_tiles", kLocoThreads},
                                               {"loco_write", kLocoThreads},
                                               {"loco_read", kLocoThreads}}};

}  // namespace

// Leaves the thread's context as it was. Outside the relaxed mode, an allocation or a wait here
// would spoil a CUDA graph that another thread is capturing.
template <typename... Arguments>
int Device::attempt(const Call<Arguments...>& function,
                    std::type_identity_t<Arguments>... arguments) const {
  if (const int result = driver_.push_context.call(context_); result != 0) return result;
  int mode = kRelaxedCapture;
  driver_.exchange_capture_mode.call(&mode);
  const int result = function.call(arguments...);
  driver_.exchange_capture_mode.call(&mode);
  Driver::Handle popped = nullptr;
  driver_.pop_context.call(&popped);
  return result;
}

template <typename... Arguments>
void Device::call(const Call<Arguments...>& function,
                  std::type_identity_t<Arguments>... arguments) const {
  check(attempt(function, arguments...), function.name);
}

void Device::check(int result, const char* function) const {
  if (result == 0) return;
  const char* reason = nullptr;
  driver_.describe.call(result, &reason);
  fail(Code::kIo, "{} failed on cuda:{} with error {}: {}", function, ordinal_, result,
       reason != nullptr ? reason : "unknown");
}

Device::Device(const Libraries& libraries, int ordinal)
    : driver_{SharedLibrary(libraries.driver)}, ordinal_(ordinal) {
  int device = 0;
  check(driver_.init.call(0), driver_.init.name);
  check(driver_.get_device.call(&device, ordinal), driver_.get_device.name);
  check(driver_.retain_context.call(&context_, device), driver_.retain_context.name);

  int major = 0;
  int minor = 0;
  call(driver_.get_attribute, &major, kCapabilityMajor, device);
  call(driver_.get_attribute, &minor, kCapabilityMinor, device);
  Driver::Handle module = nullptr;
  call(driver_.load_module, &module, cached_kernels(libraries.nvrtc, 10 * major + minor).data());
  for (const KernelFacts& kernel : kKernels) {
    call(driver_.get_function, &kernels_.emplace_back(), module, kernel.name);
  }
}

uint64_t Device::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  call(driver_.memory_info, &free, &total);
  return free;
}

std::optional<DeviceMemory> Device::allocate(uint64_t bytes) const {
  Address address = 0;
  const int result = attempt(driver_.allocate, &address, bytes);
  if (result == kOutOfMemory) return std::nullopt;
  check(result, driver_.allocate.name);
  return DeviceMemory{
      address, Resource(nullptr, [this, address](void*) { attempt(driver_.free, address); })};
}

Resource Device::allocate_pinned(uint64_t bytes) const {
  void* start = nullptr;
  const int result = attempt(driver_.allocate_pinned, &start, bytes, 0);
  if (result == kOutOfMemory) return nullptr;
  check(result, driver_.allocate_pinned.name);
  return {start, [this](void* pinned) { attempt(driver_.free_pinned, pinned); }};
}

Resource Device::pin(MutableByteView pages) const {
  if (attempt(driver_.pin, pages.data(), pages.size(), kPinnedForEveryDevice) != 0) return nullptr;
  return {pages.data(), [this](void* pinned) { attempt(driver_.unpin, pinned); }};
}

Resource Device::make_stream() const {
  Driver::Handle stream = nullptr;
  call(driver_.create_stream, &stream, kNonBlockingStream);
  return {stream, [this](void* made) { attempt(driver_.destroy_stream, made); }};
}

void Device::upload(const Resource& stream, Address to, ByteView from) const {
  if (!from.empty()) call(driver_.upload, to, from.data(), from.size(), stream.get());
}

void Device::download(const Resource& stream, MutableByteView to, Address from) const {
  if (!to.empty()) call(driver_.download, to.data(), from, to.size(), stream.get());
}

void Device::launch(const Resource& stream, Kernel kernel, uint32_t items, uint32_t sections,
                    Launch argument) const {
  const auto number = static_cast<size_t>(kernel);
  void* arguments = &argument;
  call(driver_.launch, kernels_[number], items, sections, 1, kKernels[number].threads, 1, 1, 0,
       stream.get(), &arguments, nullptr);
}

void Device::wait(const Resource& stream) const { call(driver_.wait, stream.get()); }

}  // namespace pulse::cuda
