#include "cuda/transfers.h"

namespace pulse::cuda {
namespace {

// Items that name Locations, launched as they fill up.
template <typename Item>
class Batch {
 public:
  Batch(Queue& queue, Kernel kernel) : queue_(queue), kernel_(kernel) {}

  Location locate(const GpuPointer& pointer) {
    if (pointer.strides == nullptr) return {pointer.tensor, pointer.offset, Location::kNoStrides};
    strides_.push_back(*pointer.strides);
    return {pointer.tensor, pointer.offset, strides_.size() - 1};
  }

  void add(const Item& item) {
    items_.push_back(item);
    if (std::max(items_.size(), strides_.size()) >= Queue::kMaxItems) launch();
  }

  void launch() { queue_.launch(kernel_, std::exchange(items_, {}), std::exchange(strides_, {})); }

 private:
  Queue& queue_;
  Kernel kernel_;
  std::vector<Item> items_;
  std::vector<Strides> strides_;
};

}  // namespace

void copy(Queue& queue, std::span<const Copy> copies) {
  constexpr uint64_t kBlockBytes = 128 * kKiB;
  Batch<CopyItem> batch(queue, Kernel::kCopy);
  for (const auto& [from, to, bytes] : copies) {
    for (uint64_t done = 0; done < bytes; done += kBlockBytes) {
      batch.add({batch.locate(from + done), batch.locate(to + done),
                 static_cast<uint32_t>(std::min(kBlockBytes, bytes - done))});
    }
  }
  batch.launch();
}

void scatter(Queue& queue, std::span<const Scatter> lists) {
  Batch<ScatterItem> batch(queue, Kernel::kScatter);
  for (const Scatter& list : lists) {
    batch.add(
        {batch.locate(list.chunk), list.changes.address(), list.count, list.lane_bytes, list.adds});
  }
  batch.launch();
}

GpuPointer Uploads::add(ByteView bytes, bool pinned) {
  constexpr uint64_t kWorthATransfer = 64 * kKiB;
  const GpuPointer place = buffer_.device + used_;
  const bool direct = pinned && bytes.size() >= kWorthATransfer;
  if (direct) {
    send();
    queue_.upload(place, bytes);
  } else if (const MutableByteView room = next(bytes.size()); room.data() != bytes.data()) {
    std::ranges::copy(bytes, room.begin());
  }
  used_ += room_for(bytes.size());
  if (direct) sent_ = used_;
  return place;
}

void Uploads::send() {
  queue_.upload(buffer_, sent_, used_ - sent_);
  sent_ = used_;
}

void Uploads::restart() {
  queue_.wait();
  used_ = sent_ = 0;
}

Downloads::Downloads(Queue& queue, std::vector<Run> runs, std::vector<bool> expected)
    : queue_(queue), runs_(std::move(runs)), expected_(std::move(expected)) {
  expected_.resize(runs_.size(), true);
}

ByteView Downloads::get(size_t run) {
  if (const auto found = arrived_.find(run); found != arrived_.end()) return found->second;
  arrived_.clear();
  const Queue::Buffer& buffer = queue_.outgoing();
  std::vector<Copy> copies;
  uint64_t used = 0;
  for (size_t i = run; i < runs_.size(); ++i) {
    if (i != run && !expected_[i]) continue;
    if (used + runs_[i].bytes > buffer.host.size()) break;
    copies.push_back({runs_[i].start, buffer.device + used, runs_[i].bytes});
    arrived_[i] = buffer.host.subspan(used, runs_[i].bytes);
    used += room_for(runs_[i].bytes);
  }
  copy(queue_, copies);
  queue_.download(buffer, used);
  queue_.wait();
  return arrived_.at(run);
}

}  // namespace pulse::cuda
