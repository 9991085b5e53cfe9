#include "cuda/gpu.h"

#include "cuda/transfers.h"

namespace pulse::cuda {

std::shared_ptr<Gpu> Gpu::make(const Device& device) {
  std::shared_ptr<Gpu> gpu(new Gpu(device));
  return gpu->idle_.emplace_back(Queue::make(*gpu, device)) ? gpu : nullptr;
}

std::unique_ptr<Queue> Gpu::take_queue() {
  constexpr size_t kMostQueues = 16;

  std::unique_lock lock(mutex_);
  if (idle_.empty() && queues_ < kMostQueues && can_spare(0)) {
    if (std::unique_ptr<Queue> queue = Queue::make(*this, device_)) {
      ++queues_;
      return queue;
    }
  }
  returned_.wait(lock, [&] { return !idle_.empty(); });
  std::unique_ptr<Queue> queue = std::move(idle_.back());
  idle_.pop_back();
  return queue;
}

void Gpu::with_queue(const std::function<void(Queue&)>& work) {
  std::unique_ptr<Queue> queue = take_queue();
  std::exception_ptr failure;
  for (const std::function<void(Queue&)>& step : {work, {&Queue::wait}}) {
    try {
      step(*queue);
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(queue));
  returned_.notify_one();
  if (failure) std::rethrow_exception(failure);
}

void Gpu::read(GpuPointer from, MutableByteView out) {
  if (from.strides == nullptr) {
    device_.download(stream_, out, from.address());
    device_.wait(stream_);
    return;
  }
  with_queue([&](Queue& queue) {
    const uint64_t most = queue.outgoing().host.size();
    for (uint64_t done = 0; done < out.size(); done += most) {
      Downloads piece(queue, {{from + done, std::min(most, out.size() - done)}});
      std::ranges::copy(piece.get(0), &out[done]);
    }
  });
}

void Gpu::write(GpuPointer to, ByteView bytes) {
  device_.upload(stream_, to.address(), bytes);
  device_.wait(stream_);
}

Arena::Arena(Gpu& gpu) : gpu_(gpu.shared_from_this()), allowed_(gpu.device().free_bytes() / 2) {}

GpuPointer Arena::allocate(uint64_t bytes) {
  bytes = room_for(bytes);
  const std::lock_guard lock(mutex_);
  if (bytes > room_) {
    // Blocks grow with the arena, so that there are few and the last wastes little.
    const uint64_t size = std::max(bytes, std::clamp(taken_ / 2, 2 * kMiB, 64 * kMiB));
    if (taken_ + size > allowed_) return {};
    std::optional<DeviceMemory> block = gpu_->device().allocate(size);
    if (!block) {
      allowed_ = 0;
      return {};
    }
    next_ = {gpu_.get(), blocks_.emplace_back(*std::move(block)).address};
    room_ = size;
    taken_ += size;
  }
  room_ -= bytes;
  return std::exchange(next_, next_ + bytes);
}

}  // namespace pulse::cuda
