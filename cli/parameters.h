#pragma once

#include <functional>

#include "pulse/patch.h"

// How a command declares its arguments, without including the parser.
namespace pulse::cli {

// Takes one value from the command line, or throws kInvalidArgument saying what was expected.
using Setter = std::function<void(const std::string&)>;

struct Parameter {
  enum class Kind : uint8_t {
    kOperand,
    kOperands,
    kAnyOperands,
    kFlag,
    kOption,
    kRequired,
    kRepeated
  };

  Kind kind = Kind::kFlag;
  std::string names;  // "OLD", or "-o,--output".
  std::string placeholder;
  std::string help;
  Setter set;
};

Parameter operand(const char* name, const char* help, Setter set);
Parameter operands(const char* name, const char* help, Setter set);      // One or more.
Parameter any_operands(const char* name, const char* help, Setter set);  // Or none.
Parameter flag(const char* names, const char* help, bool& given);
Parameter option(const char* names, const char* placeholder, const char* help, Setter set);
Parameter required(Parameter option);
Parameter repeated(Parameter option);

[[noreturn]] void wrong_usage(const std::string& message);

uint64_t parse_number(const std::string& text, uint64_t least = 0, uint64_t most = UINT64_MAX);
Seconds parse_seconds(const std::string& text);
Codec parse_codec_name(const std::string& text);

template <typename Target>
Setter text_into(Target& target) {
  return [&target](const std::string& text) { target = text; };
}
template <typename Target>
Setter texts_into(std::vector<Target>& targets) {
  return [&targets](const std::string& text) { targets.emplace_back(text); };
}
template <typename Target>
Setter number_into(Target& target, uint64_t least = 0, uint64_t most = UINT64_MAX) {
  return
      [&target, least, most](const std::string& text) { target = parse_number(text, least, most); };
}
template <typename Target>
Setter seconds_into(Target& target) {
  return [&target](const std::string& text) { target = parse_seconds(text); };
}

Parameter codec_option(Codec& codec);
Parameter sha256_flag(bool& sha256);

}  // namespace pulse::cli
