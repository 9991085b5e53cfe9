#include "base/file_windows.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

namespace pulse {
namespace {

constexpr uint64_t kMostWindowBytes = 16 * kMiB;
// For less, mapping costs more than copying.
constexpr uint64_t kLeastWindowBytes = 256 * kKiB;

std::atomic<bool> bus_errors_taken{false};
std::atomic<uint64_t> lost_windows{0};

// A thread faults only in the windows that it was last shown: one for each input.
thread_local std::array<MutableByteView, 4> recent_windows;

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (const MutableByteView window : recent_windows) {
    if (address - reinterpret_cast<uintptr_t>(window.data()) >= window.size()) continue;
    ++lost_windows;
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (::mmap(window.data(), window.size(), PROT_READ, kFlags, -1, 0) != MAP_FAILED) return;
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// Bytes from a disk or a network come sooner to `read`. A file system that cannot tell says no.
bool is_cached(const File& file, uint64_t offset) {
  uint8_t byte = 0;
  const iovec into{&byte, 1};
  return ::preadv2(file.descriptor(), &into, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1;
}

}  // namespace

void FileWindows::take_bus_errors() {
  struct sigaction action {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  bus_errors_taken = ::sigaction(SIGBUS, &action, nullptr) == 0;
}

FileWindows::FileWindows() : earlier_losses_(lost_windows) {}

FileWindows::~FileWindows() {
  for (auto& [thread, window] : windows_) window.close();
}

ByteView FileWindows::show(const File& file, size_t number, uint64_t offset, size_t size,
                           uint64_t end) {
  if (!bus_errors_taken) return {};
  Window& window = own_window();
  if (window.file != number || offset < window.offset ||
      offset + size > window.offset + window.mapped.size()) {
    end = std::min(end, offset + std::max<uint64_t>(size, kMostWindowBytes));
    if (end - offset < kLeastWindowBytes || !is_cached(file, end - 1)) return {};
    window.close();
    const uint64_t begin = offset - offset % static_cast<uint64_t>(::sysconf(_SC_PAGESIZE));
    void* start = ::mmap(nullptr, end - begin, PROT_READ, MAP_SHARED, file.descriptor(),
                         static_cast<off_t>(begin));
    if (start == MAP_FAILED) return {};
    window = {number, begin, {static_cast<uint8_t*>(start), end - begin}};
  }
  std::shift_right(recent_windows.begin(), recent_windows.end(), 1);
  recent_windows.front() = window.mapped;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return window.mapped.subspan(offset - window.offset, size);
}

bool FileWindows::lost_bytes() const { return lost_windows != earlier_losses_; }

FileWindows::Window& FileWindows::own_window() {
  const std::lock_guard lock(mutex_);
  return windows_[std::this_thread::get_id()];
}

void FileWindows::Window::close() {
  if (mapped.empty()) return;
  for (MutableByteView& recent : recent_windows) {
    if (recent.data() == mapped.data()) recent = {};
  }
  ::munmap(mapped.data(), mapped.size());
  mapped = {};
}

}  // namespace pulse
