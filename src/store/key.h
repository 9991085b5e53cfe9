#pragma once

#include <string_view>

namespace pulse {

// Whether `key` has the form that Store describes, and so cannot reach outside its store.
bool is_key(std::string_view key);

// Both throw kInvalidArgument.
void check_key(std::string_view key);
void check_prefix(std::string_view prefix);

}  // namespace pulse
