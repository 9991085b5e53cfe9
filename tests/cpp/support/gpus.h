#pragma once

#include <cstdlib>
#include <deque>

#include "patch/in_memory.h"
#include "patch/open_gpu.h"
#include "stand_in/stand_in.h"
#include "support/models.h"

// Models on the stand-in for a GPU.
namespace pulse::testing {

// A device is tested once in a process, so a test that breaks one takes a number of its own.
inline std::shared_ptr<cuda::Gpu> open_stand_in(int ordinal = 0, const Observer& observer = {}) {
  const TempFolder cache;
  ::setenv("XDG_CACHE_HOME", cache.path().c_str(), 1);
  return open_gpu({PULSE_STAND_IN, PULSE_STAND_IN}, ordinal, observer);
}

inline stand_in::Counters gpu_counters() {
  stand_in::Counters counters{};
  stand_in_counters(&counters);
  return counters;
}

inline uint64_t bus_bytes() { return gpu_counters().uploaded + gpu_counters().downloaded; }

// Ends the stand-in's faults with a test.
struct GpuFaults {
  GpuFaults() = default;
  GpuFaults(const GpuFaults&) = delete;
  GpuFaults& operator=(const GpuFaults&) = delete;
  ~GpuFaults() { stand_in_mend(); }
};

enum class Memory : uint8_t {
  kHost,
  kOwner,  // Behind a TensorAccess.
  kGpu,
  kGpuUnaligned,
  kGpuStrided,  // With a gap after each element.
};

// A copy of a model, in memory of exactly its size, so that ASan sees any access past it.
class PlacedModel {
 public:
  PlacedModel(const Model& model, Memory kind, std::shared_ptr<cuda::Gpu> gpu = open_stand_in())
      : kind_(kind), gpu_(std::move(gpu)), shapes_(model) {
    std::vector<LiveTensor> tensors;
    for (const Tensor& tensor : model) {
      const uint64_t width = element_bytes(tensor.info.dtype);
      Bytes& block = blocks_.emplace_back(
          tensor.data.size() * (kind == Memory::kGpuStrided ? 2 : 1) + skipped());
      const GpuPointer on_gpu{gpu_.get(), stand_in::device_address(block.data() + skipped())};
      TensorMemory& memory = tensors.emplace_back(LiveTensor{tensor.info}).memory;
      if (kind == Memory::kHost) memory.host = block.data();
      if (kind == Memory::kOwner) memory.access = std::make_shared<Owner>(block, width);
      if (kind >= Memory::kGpu) memory.gpu = on_gpu;
      if (kind != Memory::kGpuStrided) continue;
      memory.gpu.strides = &strides_.emplace_back(cuda::Strides{
          2, {width, tensor.data.size() / width}, {1, static_cast<int64_t>(2 * width)}});
    }
    live_ = std::make_shared<const LiveModel>(std::move(tensors));
    assign(model);
  }

  [[nodiscard]] const LiveModelPtr& live() const { return live_; }

  void assign(const Model& model) {
    for (size_t tensor = 0; tensor < model.size(); ++tensor) {
      for (size_t at = 0; at < model[tensor].data.size(); ++at)
        byte(tensor, at) = model[tensor].data[at];
    }
  }

  Model contents() {
    for (size_t tensor = 0; tensor < shapes_.size(); ++tensor) {
      for (size_t at = 0; at < shapes_[tensor].data.size(); ++at)
        shapes_[tensor].data[at] = byte(tensor, at);
    }
    return shapes_;
  }

  uint8_t& byte(size_t tensor, size_t at) {
    if (kind_ != Memory::kGpuStrided) return blocks_[tensor][at + skipped()];
    const size_t width = element_bytes(shapes_[tensor].info.dtype);
    return blocks_[tensor][at / width * 2 * width + at % width];
  }

 private:
  class Owner final : public TensorAccess {
   public:
    Owner(Bytes& bytes, size_t width) : bytes_(bytes), width_(width) {}

    void read(uint64_t offset, MutableByteView out) override {
      std::copy_n(&bytes_[offset], out.size(), out.data());
    }
    void write(uint64_t offset, ByteView bytes) override {
      std::ranges::copy(bytes, &bytes_[offset]);
    }
    void scatter(std::span<const int64_t> indices, ByteView values) override {
      for (size_t i = 0; i < indices.size(); ++i)
        write(indices[i] * width_, values.subspan(i * width_, width_));
    }

   private:
    Bytes& bytes_;
    size_t width_;
  };

  [[nodiscard]] size_t skipped() const { return kind_ == Memory::kGpuUnaligned ? 3 : 0; }

  Memory kind_;
  std::shared_ptr<cuda::Gpu> gpu_;
  Model shapes_;
  std::deque<Bytes> blocks_;
  std::deque<cuda::Strides> strides_;
  LiveModelPtr live_;
};

}  // namespace pulse::testing
