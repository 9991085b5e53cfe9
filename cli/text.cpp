#include "text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/asn1.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>

#include "base/bytes.h"

namespace pulse::cli {
namespace {

bool is_unsafe(uint64_t code) {
  const auto within = [code](uint32_t first, uint32_t last) {
    return code >= first && code <= last;
  };
  return code < 0x20 || within(0x7F, 0x9F) || code == 0x61C || within(0x200E, 0x200F) ||
         within(0x2028, 0x202E) || within(0x2066, 0x2069);
}

std::string three_digits(double value, std::string_view unit) {
  const int decimals = std::abs(value) < 9.995 ? 2 : std::abs(value) < 99.95 ? 1 : 0;
  return fmt::format("{:.{}f}{}", value, decimals, unit);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    unsigned long code = 0;
    const int length =
        UTF8_getc(view_of(text).data(), static_cast<int>(text.substr(0, 4).size()), &code);
    const size_t bytes = std::max(length, 1);
    if (length > 0 && !is_unsafe(code)) {
      shown += text.substr(0, bytes);
    } else if (bytes == 1) {
      shown += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else {
      shown += fmt::format("\\u{:04x}", code);
    }
    text.remove_prefix(bytes);
  }
  return shown;
}

std::string size_text(uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  auto value = static_cast<double>(bytes) / 1000;
  for (const char* unit : {" kB", " MB", " GB"}) {
    if (value < 999.5) return three_digits(value, unit);
    value /= 1000;
  }
  return three_digits(value, " TB");
}

std::string time_text(Seconds duration) {
  const double seconds = duration.count();
  if (std::abs(seconds) < 0.9995) return three_digits(seconds * 1000, " ms");
  if (std::abs(seconds) < 600) return three_digits(seconds, " s");
  return std::abs(seconds) < 7200 ? three_digits(seconds / 60, " min")
                                  : three_digits(seconds / 3600, " h");
}

std::string percent_text(double share) {
  return share > 0 && share < 0.00005 ? "<0.01%" : three_digits(share * 100, "%");
}

std::string utc_text(int64_t unix_ms) {
  const std::time_t seconds = unix_ms / 1000;
  std::tm parts{};
  std::array<char, 64> text{};
  if (gmtime_r(&seconds, &parts) == nullptr) return "?";
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%SZ", &parts)};
}

std::string count_text(uint64_t count, std::string_view noun) {
  const char* ending = count == 1 ? "" : noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{} {}{}", count, noun, ending);
}

std::string joined(const std::vector<std::string>& items) {
  return fmt::format("{}", fmt::join(items, ", "));
}

std::string ranges_text(const std::vector<uint64_t>& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return joined(ranges);
}

}  // namespace pulse::cli
