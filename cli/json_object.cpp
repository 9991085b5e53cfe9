#include "json_object.h"

#include <cmath>
#include <nlohmann/json.hpp>

namespace pulse::cli {

void JsonObject::append(std::string& list, const std::string& item) {
  if (!list.empty()) list += ',';
  list += item;
}

std::string JsonObject::encode_text(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string JsonObject::encode(double number) { return nlohmann::json(number).dump(); }

std::string JsonObject::encode(Seconds duration) {
  return encode(std::round(duration.count() * 1e9) / 1e9);
}

std::string JsonObject::encode(const std::map<std::string, std::string>& pairs) {
  JsonObject object;
  for (const auto& [key, value] : pairs) object.add(key, value);
  return object.text();
}

}  // namespace pulse::cli
