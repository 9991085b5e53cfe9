#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pulse {

std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);
// Empty unless all of `text` is one decimal number.
std::optional<uint64_t> parse_count(std::string_view text);
bool has_control_characters(std::string_view text);
// `text` with every copy of `secret` blanked out.
std::string without_secret(std::string text, std::string_view secret);

}  // namespace pulse
