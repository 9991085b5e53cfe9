#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>

namespace pulse {

// A T that a forked child makes anew. The child never uses or destroys its parent's: a mutex in it
// may be held by a thread that the child lacks, and closing a TLS connection would end it for both.
template <typename T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    const Slot* slot = slot_.load();
    if (slot->owner == ::getpid()) delete slot;
  }

  T& get() {
    Slot* slot = slot_.load();
    if (slot->owner == ::getpid()) return slot->value;
    auto fresh = std::make_unique<Slot>();
    if (slot_.compare_exchange_strong(slot, fresh.get())) slot = fresh.release();
    return slot->value;
  }

 private:
  struct Slot {
    pid_t owner = ::getpid();
    T value;
  };
  std::atomic<Slot*> slot_{new Slot};
};

}  // namespace pulse
