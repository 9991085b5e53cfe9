#pragma once

#include <string_view>

namespace pulse {

std::string_view version();

}  // namespace pulse
