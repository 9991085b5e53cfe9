#include "parameters.h"

#include <fmt/core.h>

#include <charconv>

namespace pulse::cli {
namespace {

// Decimal only, and the whole text: "010" is ten, and "-1", "1e3" and "7x" are not integers.
template <typename Number>
std::optional<Number> parse_whole(const std::string& text) {
  Number value{};
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

}  // namespace

Parameter operand(const char* name, const char* help, Setter set) {
  return {Parameter::Kind::kOperand, name, "", help, std::move(set)};
}

Parameter operands(const char* name, const char* help, Setter set) {
  return {Parameter::Kind::kOperands, name, "", help, std::move(set)};
}

Parameter any_operands(const char* name, const char* help, Setter set) {
  return {Parameter::Kind::kAnyOperands, name, "", help, std::move(set)};
}

Parameter flag(const char* names, const char* help, bool& given) {
  return {Parameter::Kind::kFlag, names, "", help, [&given](const std::string&) { given = true; }};
}

Parameter option(const char* names, const char* placeholder, const char* help, Setter set) {
  return {Parameter::Kind::kOption, names, placeholder, help, std::move(set)};
}

Parameter required(Parameter option) {
  option.kind = Parameter::Kind::kRequired;
  return option;
}

Parameter repeated(Parameter option) {
  option.kind = Parameter::Kind::kRepeated;
  return option;
}

void wrong_usage(const std::string& message) { throw Error(Code::kInvalidArgument, message); }

uint64_t parse_number(const std::string& text, uint64_t least, uint64_t most) {
  const std::optional<uint64_t> number = parse_whole<uint64_t>(text);
  if (number && *number >= least && *number <= most) return *number;
  const std::string range = most == UINT64_MAX ? fmt::format("of {} or more", least)
                                               : fmt::format("from {} to {}", least, most);
  wrong_usage(fmt::format("expected a whole number {}, got '{}'", range, text));
}

Seconds parse_seconds(const std::string& text) {
  constexpr double kLeast = 0.001;
  constexpr double kMost = 1e6;
  const std::optional<double> seconds = parse_whole<double>(text);
  if (seconds && *seconds >= kLeast && *seconds <= kMost) return Seconds(*seconds);
  wrong_usage(fmt::format("expected seconds from {} to {}, got '{}'", kLeast, kMost, text));
}

Codec parse_codec_name(const std::string& text) {
  if (const std::optional<Codec> codec = parse_codec(text)) return *codec;
  wrong_usage(fmt::format("expected context, values, values-lz4 or dense, got '{}'", text));
}

Parameter codec_option(Codec& codec) {
  return option("--codec", "NAME", "context (default, smallest), values, values-lz4 or dense",
                [&codec](const std::string& text) { codec = parse_codec_name(text); });
}

Parameter sha256_flag(bool& sha256) {
  return flag("--sha256", "Also store the SHA-256 of all weights, which readers check", sha256);
}

}  // namespace pulse::cli
