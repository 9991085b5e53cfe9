#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "pulse/cancel.h"

namespace pulse::cli {

// Builds one line of ASCII JSON, keys in the order given. It spares each command the compile time
// of the JSON library.
class JsonObject {
 public:
  template <typename Value>
  JsonObject& add(std::string_view key, const Value& value) {
    append(members_, encode_text(key) + ":" + encode(value));
    return *this;
  }
  // Null for an empty string.
  JsonObject& add_or_null(std::string_view key, const std::string& value) {
    return add(key, value.empty() ? std::nullopt : std::optional(value));
  }

  [[nodiscard]] std::string text() const { return "{" + members_ + "}"; }

 private:
  static void append(std::string& list, const std::string& item);
  static std::string encode_text(std::string_view text);
  static std::string encode(double number);
  static std::string encode(Seconds duration);
  static std::string encode(const JsonObject& object) { return object.text(); }
  static std::string encode(const std::map<std::string, std::string>& pairs);

  template <typename Value>
  static std::string encode(const Value& value) {
    if constexpr (std::is_same_v<Value, bool>) {
      return value ? "true" : "false";
    } else if constexpr (std::is_integral_v<Value>) {
      return std::to_string(value);
    } else {
      return encode_text(value);
    }
  }
  template <typename Value>
  static std::string encode(const std::optional<Value>& value) {
    return value ? encode(*value) : "null";
  }
  template <typename Value>
  static std::string encode(const std::vector<Value>& values) {
    std::string list;
    for (const Value& value : values) append(list, encode(value));
    return "[" + list + "]";
  }

  std::string members_;
};

}  // namespace pulse::cli
