#include "store/key.h"

#include "base/fail.h"

namespace pulse {
namespace {

bool is_part(std::string_view part) {
  constexpr std::string_view kLetters =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-";
  return !part.empty() && part != "." && part != ".." &&
         part.find_first_not_of(kLetters) == std::string_view::npos;
}

}  // namespace

bool is_key(std::string_view key) {
  for (size_t slash = key.find('/'); slash != std::string_view::npos; slash = key.find('/')) {
    if (!is_part(key.substr(0, slash))) return false;
    key.remove_prefix(slash + 1);
  }
  return is_part(key);
}

void check_key(std::string_view key) {
  if (!is_key(key)) fail(Code::kInvalidArgument, "{} is not a valid key", quote(key));
}

void check_prefix(std::string_view prefix) {
  if (prefix.empty()) return;
  if (prefix.back() != '/' || !is_key(prefix.substr(0, prefix.size() - 1))) {
    fail(Code::kInvalidArgument, "{} is not a valid key prefix", quote(prefix));
  }
}

}  // namespace pulse
