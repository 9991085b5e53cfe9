#pragma once

#include "base/text.h"
#include "stream/records.h"

// Times that other machines have written into records.
namespace pulse {

// By this machine's clock, so it may be negative.
inline Seconds age_of(UnixTime time) {
  return Seconds(unix_now().time_since_epoch()) - Seconds(time.time_since_epoch());
}

inline std::string time_note(UnixTime time) {
  return std::to_string(time.time_since_epoch().count());
}

inline std::optional<UnixTime> time_in_note(const std::string& note) {
  const std::optional<int64_t> count = parse_decimal<int64_t>(note);
  return count ? std::optional(UnixTime(UnixTime::duration(*count))) : std::nullopt;
}

}  // namespace pulse
