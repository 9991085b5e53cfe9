#pragma once

#include "pulse/tensor.h"

namespace pulse {

// Such as "attention" or "norm": a guess from the names that common architectures use.
std::string layer_kind(const TensorInfo& tensor);

}  // namespace pulse
