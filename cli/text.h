#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

#include "pulse/cancel.h"

// Figures and outside text, as people read them.
namespace pulse::cli {

// Escapes what a terminal would act on or a reader be misled by: control characters, line
// separators, marks that reorder text, and bytes that are not UTF-8.
std::string printable(std::string_view text);

std::string size_text(uint64_t bytes);  // "1.25 MB"
std::string time_text(Seconds duration);
std::string percent_text(double share);
std::string utc_text(int64_t unix_ms);
std::string count_text(uint64_t count, std::string_view noun);  // "1 patch", "2 patches"
std::string joined(const std::vector<std::string>& items);
// "0-3, 7" for the ascending numbers 0, 1, 2, 3, 7.
std::string ranges_text(const std::vector<uint64_t>& numbers);

}  // namespace pulse::cli
