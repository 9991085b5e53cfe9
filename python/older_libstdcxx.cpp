// std::condition_variable::wait is all that would tie a wheel to GCC 12's libstdc++, which RHEL 9
// and Amazon Linux 2023 lack. The linker sends its callers here.

#include <pthread.h>

#include <condition_variable>
#include <mutex>

namespace pulse {

void wait_for_signal(std::condition_variable& condition,
                     std::unique_lock<std::mutex>& lock) __asm__("__wrap_" PULSE_WAIT_SYMBOL);

void wait_for_signal(std::condition_variable& condition, std::unique_lock<std::mutex>& lock) {
  ::pthread_cond_wait(condition.native_handle(), lock.mutex()->native_handle());
}

}  // namespace pulse
