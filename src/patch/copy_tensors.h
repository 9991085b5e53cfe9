#pragma once

#include "tensor/weights.h"

namespace pulse {

struct TensorCopy {
  size_t tensor = 0;  // Of the source.
  uint64_t bytes = 0;
  TensorMemory to;
};

// Copies whole tensors over threads, to and from any memory. A replay may be written over its own
// base, and is decoded on the GPU if both are there.
void copy_tensors(const Tensors& source, std::span<const TensorCopy> copies, unsigned threads);

}  // namespace pulse
