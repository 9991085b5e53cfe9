#include "base/pool.h"

#include <utility>

#include "pulse/error.h"

namespace pulse {

struct Task::State {
  std::mutex mutex;
  std::condition_variable finished;
  std::function<void()> job;  // Empty once it has been taken.
  bool runs_when_awaited = false;
  bool done = false;
  std::exception_ptr failure;

  void run(bool cancelled) {
    std::unique_lock lock(mutex);
    std::function<void()> taken = std::exchange(job, nullptr);
    if (!taken) return;
    lock.unlock();
    std::exception_ptr thrown;
    try {
      if (cancelled) throw Error(Code::kCancelled, "cancelled");
      taken();
    } catch (...) {
      thrown = std::current_exception();
    }
    taken = nullptr;  // What the job holds is freed before anyone sees it done.
    lock.lock();
    failure = thrown;
    done = true;
    finished.notify_all();
  }
};

bool Task::done() const {
  if (!state_) return true;
  const std::lock_guard lock(state_->mutex);
  return state_->done;
}

std::exception_ptr Task::outcome(const Cancel& cancel) const {
  if (!state_) return nullptr;
  if (state_->runs_when_awaited) state_->run(false);
  constexpr std::chrono::milliseconds kCancelPoll{20};
  std::unique_lock lock(state_->mutex);
  while (!state_->finished.wait_for(lock, kCancelPoll, [&] { return state_->done; })) {
    cancel.check();
  }
  return state_->failure;
}

void Task::wait(const Cancel& cancel) const {
  if (const std::exception_ptr failure = outcome(cancel)) std::rethrow_exception(failure);
}

Task Pool::submit(std::function<void()> job) {
  Task task;
  task.state_ = std::make_shared<Task::State>();
  task.state_->job = std::move(job);
  task.state_->runs_when_awaited = most_workers_ == 0;
  std::unique_lock lock(mutex_);
  if (stopping_) {
    lock.unlock();
    task.state_->run(true);
    return task;
  }
  while (!queue_.empty() && queue_.front().done()) queue_.pop_front();
  if (queue_.size() >= idle_ && workers_.size() < most_workers_) {
    workers_.emplace_back([this] { work(); });
  }
  queue_.push_back(task);
  wake_.notify_one();
  return task;
}

void Pool::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  const std::deque<Task> dropped = std::exchange(queue_, {});
  std::vector<std::thread> workers = std::exchange(workers_, {});
  lock.unlock();
  wake_.notify_all();
  for (const Task& task : dropped) task.state_->run(true);
  for (std::thread& worker : workers) worker.join();
}

void Pool::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    wake_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    --idle_;
    if (stopping_) return;
    const Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task.state_->run(false);
    lock.lock();
  }
}

}  // namespace pulse
