#pragma once

#include "base/bytes.h"

// Every binary format opens with seven letters and a version byte.
namespace pulse {

constexpr size_t kMagicBytes = 8;
constexpr uint8_t kFormatVersion = 1;

struct Magic {
  std::string_view letters;
  std::string_view subject;  // Such as "a PULSE patch".

  void write(ByteWriter& out) const;
  // Throws kCorrupt for other letters, and kUnsupported for a newer version.
  void check(ByteView start) const;
};

}  // namespace pulse
