#pragma once

#include <string_view>

namespace pulse {

std::string_view version();

// The instruction set that the kernels run on, such as "AVX2".
std::string_view simd_target();

}  // namespace pulse
