#pragma once

#include <string>
#include <string_view>

namespace pulse {

// An http or https address with no user, query or fragment.
struct Url {
  std::string scheme;
  std::string host;  // An IPv6 address keeps its brackets.
  std::string port;  // Empty for the scheme's default.
  std::string path;  // Percent-encoded, with no '/' at its end.

  // Throws kInvalidArgument, naming `subject` and never the text, which may hold a password.
  static Url parse(const std::string& text, std::string_view subject);

  [[nodiscard]] std::string authority() const { return port.empty() ? host : host + ":" + port; }
  [[nodiscard]] std::string text() const { return scheme + "://" + authority() + path; }
};

// The scheme, host and port of any address. Empty if it is malformed.
std::string origin_of(const std::string& address);
// Throws kDenied for a redirect that would leave TLS. It quotes neither address.
void check_redirect(const std::string& from, const std::string& to);

// Escapes every byte but letters, digits, "-._~" and those in `kept`.
std::string percent_encode(std::string_view text, std::string_view kept = "");
std::string percent_decode(const std::string& text);

}  // namespace pulse
