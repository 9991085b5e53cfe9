#pragma once

#include <functional>
#include <utility>

namespace pulse {

// While it exists, it calls `on_progress` whenever a request of this thread receives bytes of a
// successful reply, or sends bytes of a slow upload. That tells a slow link from a silent store.
class BodyListener {
 public:
  explicit BodyListener(std::function<void()> on_progress)
      : on_progress_(std::move(on_progress)), outer_(std::exchange(current(), this)) {}
  BodyListener(const BodyListener&) = delete;
  BodyListener& operator=(const BodyListener&) = delete;
  ~BodyListener() { current() = outer_; }

  // Called by the stores.
  static void notify() {
    for (const BodyListener* listener = current(); listener != nullptr; listener = listener->outer_)
      listener->on_progress_();
  }

 private:
  static const BodyListener*& current() {
    thread_local const BodyListener* listener = nullptr;
    return listener;
  }

  std::function<void()> on_progress_;
  const BodyListener* outer_;
};

}  // namespace pulse
