#include "base/fail.h"

namespace pulse {

std::string_view code_name(Code code) {
  switch (code) {
    case Code::kInvalidArgument:
      return "invalid_argument";
    case Code::kNotFound:
      return "not_found";
    case Code::kCorrupt:
      return "corrupt";
    case Code::kUnsupported:
      return "unsupported";
    case Code::kWrongBase:
      return "wrong_base";
    case Code::kIo:
      return "io";
    case Code::kUnavailable:
      return "unavailable";
    case Code::kDenied:
      return "denied";
    case Code::kFenced:
      return "fenced";
    case Code::kStreamReplaced:
      return "stream_replaced";
    case Code::kUntrusted:
      return "untrusted";
    case Code::kTimeout:
      return "timeout";
    case Code::kCancelled:
      return "cancelled";
  }
  return "unknown";
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  size_t kept = std::min(text.size(), kLongest);
  while (kept > 0 && kept < text.size() && (static_cast<uint8_t>(text[kept]) & 0xC0) == 0x80) {
    --kept;  // Do not cut a UTF-8 character in two.
  }
  std::string quoted = "'";
  for (const char letter : text.substr(0, kept)) {
    const auto byte = static_cast<uint8_t>(letter);
    quoted += byte < 0x20 || byte == 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, letter);
  }
  return quoted + (kept < text.size() ? "...'" : "'");
}

}  // namespace pulse
