#pragma once

#include <bit>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "pulse/tensor.h"

namespace pulse {

static_assert(std::endian::native == std::endian::little, "PULSE needs a little-endian machine");

constexpr uint64_t kKiB = 1024;
constexpr uint64_t kMiB = 1024 * kKiB;
constexpr uint64_t kGiB = 1024 * kMiB;

inline ByteView view_of(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}
inline std::string_view text_of(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}
inline Bytes bytes_of(ByteView bytes) { return {bytes.begin(), bytes.end()}; }
inline Bytes bytes_of(std::string_view text) { return {text.begin(), text.end()}; }

template <typename T>
T load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}
template <typename T>
void store(uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

std::string to_hex(ByteView bytes);
// Takes lower case only, so that a value has one spelling.
std::optional<Bytes> from_hex(std::string_view text);
// `bytes` bytes from the system's secure generator, as hex.
std::string random_hex(size_t bytes);

class ByteWriter {
 public:
  void raw(ByteView bytes) { bytes_.insert(bytes_.end(), bytes.begin(), bytes.end()); }
  template <typename T>
  void fixed(T value) {
    bytes_.resize(bytes_.size() + sizeof(T));
    store(bytes_.data() + bytes_.size() - sizeof(T), value);
  }
  // Unsigned LEB128.
  void varint(uint64_t value);
  // A varint length, then the bytes.
  void sized(ByteView bytes);
  void text(std::string_view text) { sized(view_of(text)); }

  [[nodiscard]] size_t size() const { return bytes_.size(); }
  [[nodiscard]] ByteView view() const { return bytes_; }
  Bytes take() { return std::exchange(bytes_, {}); }

 private:
  Bytes bytes_;
};

// Reads what a ByteWriter wrote. Every overrun throws kCorrupt, naming `subject` (a literal).
class ByteReader {
 public:
  ByteReader(ByteView bytes, std::string_view subject) : rest_(bytes), subject_(subject) {}

  ByteView raw(uint64_t size);
  template <typename T>
  T fixed() {
    return load<T>(raw(sizeof(T)).data());
  }
  uint64_t varint();
  uint64_t varint_at_most(uint64_t limit, std::string_view field);
  // A count of entries, refused unless that many of at least `entry_bytes` can follow.
  size_t count(size_t entry_bytes);
  ByteView sized() { return raw(varint()); }
  std::string text() { return std::string(text_of(sized())); }

  [[nodiscard]] size_t remaining() const { return rest_.size(); }
  void expect_end() const;

 private:
  ByteView rest_;
  std::string_view subject_;
};

}  // namespace pulse
