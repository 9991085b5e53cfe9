#pragma once

#include "patch/windows.h"
#include "tensor/weights.h"

// Tensors in the caller's memory.
namespace pulse {

// Throws kInvalidArgument unless `bytes` is the size that the dtype and shape give.
void check_tensor_size(const TensorInfo& info, uint64_t bytes);

// Such as "BF16 [2, 3]".
std::string describe_type(const TensorInfo& info);

class MemoryWeights final : public Weights {
 public:
  // In the standard layout. `similar` is used as that layout if it has the same tensors.
  explicit MemoryWeights(std::span<const TensorView> tensors, const LayoutPtr& similar = nullptr);

  [[nodiscard]] const LayoutPtr& layout() const override { return layout_; }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override {
    return data_[tensor].subspan(offset, scratch.size());
  }

 private:
  LayoutPtr layout_;
  std::vector<ByteView> data_;
};

// Where a tensor of a layout is to be written. One tensor may go to several places.
struct Destination {
  size_t tensor = 0;
  MutableByteView data;
};

// Drops the empty ones, and all but one of those that share their memory. Throws kInvalidArgument
// if any overlap in part, or share memory and are not `same` in their new bytes.
std::vector<Destination> without_ties(std::vector<Destination> destinations, const Layout& layout,
                                      const std::function<bool(size_t, size_t)>& same);

// Copies whole tensors over threads. A replay may be written over its own base.
void copy_tensors(const Weights& source, std::span<const Destination> destinations,
                  unsigned threads);

}  // namespace pulse
