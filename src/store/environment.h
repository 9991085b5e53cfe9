#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <string_view>

namespace pulse {

// A copy of the environment's variables, since getenv is unsafe while another thread calls setenv.
class Environment {
 public:
  using Variables = std::map<std::string, std::string, std::less<>>;

  explicit Environment(Variables variables) : variables_(std::move(variables)) {}
  static Environment of_process();

  // Without the space around it, as a file with CRLF line ends leaves. Empty if unset.
  [[nodiscard]] std::string get(std::string_view name) const;
  [[nodiscard]] std::string first_of(std::initializer_list<std::string_view> names) const;
  [[nodiscard]] bool is_true(std::string_view name) const;

 private:
  Variables variables_;
};

}  // namespace pulse
