#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <random>
#include <thread>

namespace pulse::testing {

// Runs actors on threads, but only one at a time, so that a seed fixes the whole interleaving.
class Scheduler {
 public:
  explicit Scheduler(uint64_t seed) : random_(seed) {}

  uint64_t below(uint64_t limit) { return random_() % limit; }
  bool chance(double probability) {
    return static_cast<double>(below(1 << 20)) < probability * (1 << 20);
  }

  void run(const std::vector<std::function<void()>>& actors) {
    std::vector<std::jthread> threads;
    const std::lock_guard lock(mutex_);
    turns_.resize(actors.size());
    for (size_t actor = 0; actor < actors.size(); ++actor) {
      live_.push_back(actor);
      threads.emplace_back([this, actor, &actors] {
        std::unique_lock held(mutex_);
        turns_[actor].wait(held, [&] { return current_ == actor; });
        held.unlock();
        actors[actor]();
        held.lock();
        std::erase(live_, actor);
        pass_turn();
      });
    }
    pass_turn();
  }

  // Lets any actor go next. Outside `run` it does nothing.
  void yield() {
    std::unique_lock lock(mutex_);
    if (live_.empty()) return;
    const size_t self = current_;
    pass_turn();
    turns_[self].wait(lock, [&] { return current_ == self; });
  }

 private:
  void pass_turn() {
    if (live_.empty()) return;
    current_ = live_[below(live_.size())];
    turns_[current_].notify_one();
  }

  std::mt19937_64 random_;
  std::mutex mutex_;
  std::deque<std::condition_variable> turns_;
  std::vector<size_t> live_;
  size_t current_ = SIZE_MAX;
};

}  // namespace pulse::testing
