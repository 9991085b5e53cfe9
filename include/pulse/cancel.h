#pragma once

#include <atomic>
#include <chrono>
#include <memory>

namespace pulse {

using Seconds = std::chrono::duration<double>;

// Stops long calls from another thread or a signal handler. Copies share one flag.
class Cancel {
 public:
  Cancel();

  // A token that is cancelled with this one, and can also be cancelled alone.
  [[nodiscard]] Cancel child() const;

  // Async-signal-safe.
  void cancel() const noexcept;
  [[nodiscard]] bool cancelled() const noexcept;

  // Both throw kCancelled once cancelled.
  void check() const;
  void sleep(Seconds duration) const;

 private:
  struct State {
    std::atomic<bool> cancelled{false};
    std::shared_ptr<const State> parent;
  };
  std::shared_ptr<State> state_;
};

}  // namespace pulse
