#pragma once

#include <map>

#include "tensor/weights.h"

namespace pulse {

// The tensors of a stream's base model, by name. Each may be in a different place.
class BaseTensors {
 public:
  struct Entry {
    TensorInfo info;
    std::shared_ptr<const Weights> source;  // Null if this tensor has not been found.
    size_t tensor = 0;                      // Its number in `source`.
    // The source is what the reader holds, from which the chain starts, and may be overwritten.
    bool is_held = false;

    // As Tensors::read.
    [[nodiscard]] ByteView read(uint64_t offset, MutableByteView scratch) const;
  };

  // Null unless the base has a tensor with this name, dtype and shape.
  [[nodiscard]] const Entry* find(const TensorInfo& info) const;

  std::map<std::string, Entry, std::less<>> entries;
};
using BaseTensorsPtr = std::shared_ptr<const BaseTensors>;

}  // namespace pulse
