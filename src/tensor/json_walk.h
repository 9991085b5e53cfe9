#pragma once

#include <functional>

#include "base/bytes.h"

namespace pulse {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// One value in a JSON text, or the end of an object or array. Views last only for the call.
struct JsonEvent {
  enum class Kind { kObject, kArray, kEnd, kString, kUnsigned, kNull, kOther };

  Kind kind = Kind::kOther;
  size_t depth = 0;      // 0 for the outermost value, and for its end.
  std::string_view key;  // Empty unless the value is in an object.
  std::string_view text;
  uint64_t number = 0;
};

// Visits `json` in order without building it, so repeated keys are seen and memory stays bounded.
// Throws kCorrupt, naming `subject`.
void walk_json(std::string_view json, std::string_view subject,
               const std::function<void(const JsonEvent&)>& visit);

// `text`, which is UTF-8, as a JSON string.
std::string json_string(std::string_view text);

bool is_utf8(std::string_view text);

}  // namespace pulse
