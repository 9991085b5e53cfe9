#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace pulse {

enum class Code {
  kInvalidArgument,  // The call or its options are wrong.
  kNotFound,         // A file, stream, version or object is absent.
  kCorrupt,          // Bytes break their format, or fail their checksum.
  kUnsupported,      // A kind of file that PULSE does not read, or a newer format.
  kWrongBase,        // A patch was made for other weights.
  kIo,               // A local file failed, or changed while it was read.
  kUnavailable,      // The store failed in a way that may pass.
  kDenied,           // The store refused the credentials or the operation.
  kFenced,           // Another writer took the stream.
  kStreamReplaced,   // The stream is not the one that was being followed.
  kUntrusted,        // A signature is absent or wrong.
  kTimeout,
  kCancelled,
};

// A stable name for programs, such as "wrong_base".
std::string_view code_name(Code code);

// Every failure that PULSE reports. The message names the cause and, if there is one, the remedy.
class Error : public std::runtime_error {
 public:
  Error(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] Code code() const noexcept { return code_; }

 private:
  Code code_;
};

}  // namespace pulse
