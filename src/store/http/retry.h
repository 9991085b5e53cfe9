#pragma once

#include "base/fail.h"
#include "pulse/cancel.h"
#include "store/environment.h"

namespace pulse {

// How long the one try of a best-effort put may take.
constexpr Seconds kBestEffortTime{2};

struct RetryPolicy {
  int attempts = 8;
  Seconds first_delay{0.1};

  // Reads PULSE_STORE_ATTEMPTS and PULSE_STORE_BACKOFF.
  static RetryPolicy from(const Environment& environment);

  // Doubles with each failure, and is drawn from the upper half of that so that workers spread out.
  [[nodiscard]] Seconds delay_after(int failures) const;
};

// A positive number of seconds from the variable `name`, or `otherwise` if it is unset.
Seconds seconds_setting(const Environment& environment, std::string_view name, Seconds otherwise);

// A transient fault for which the server has said how long to wait.
class Throttled : public Error {
 public:
  Throttled(const std::string& message, Seconds wait)
      : Error(Code::kUnavailable, message), wait_(wait) {}
  [[nodiscard]] Seconds wait() const { return wait_; }

 private:
  Seconds wait_;
};

// Sleeps before the next attempt, or throws if `error` is final.
void wait_or_give_up(const RetryPolicy& policy, int failures, const Error& error,
                     const Cancel& cancel);

// Runs `action` until it no longer throws kUnavailable, or the attempts are spent.
template <typename Action>
auto with_retries(const RetryPolicy& policy, const Cancel& cancel, Action&& action) {
  for (int failures = 1;; ++failures) {
    try {
      return action();
    } catch (const Error& error) {
      wait_or_give_up(policy, failures, error, cancel);
    }
  }
}

}  // namespace pulse
