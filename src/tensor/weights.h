#pragma once

#include "tensor/layout.h"

namespace pulse {

// Readable weights: in files, in a mirror or in the caller's memory. Threads may share one.
class Weights {
 public:
  virtual ~Weights() = default;

  [[nodiscard]] virtual const LayoutPtr& layout() const = 0;

  // `scratch.size()` bytes of a tensor from `offset`: where they lie in memory, or else in
  // `scratch`.
  [[nodiscard]] virtual ByteView read(size_t tensor, uint64_t offset,
                                      MutableByteView scratch) const = 0;

  // Throws kIo if the weights are known to have changed since they were opened.
  virtual void check_unchanged() const {}
};

}  // namespace pulse
