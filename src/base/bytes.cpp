#include "base/bytes.h"

#include <openssl/rand.h>

#include "base/fail.h"

namespace pulse {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

}  // namespace

std::string to_hex(ByteView bytes) {
  std::string text;
  text.reserve(2 * bytes.size());
  for (const uint8_t byte : bytes) {
    text += kHexDigits[byte >> 4];
    text += kHexDigits[byte & 15];
  }
  return text;
}

std::optional<Bytes> from_hex(std::string_view text) {
  if (text.size() % 2 != 0) return std::nullopt;
  Bytes bytes(text.size() / 2);
  for (size_t i = 0; i < text.size(); ++i) {
    const size_t digit = kHexDigits.find(text[i]);
    if (digit == std::string_view::npos) return std::nullopt;
    bytes[i / 2] = static_cast<uint8_t>(bytes[i / 2] << 4 | digit);
  }
  return bytes;
}

std::string random_hex(size_t bytes) {
  Bytes random(bytes);
  if (RAND_bytes(random.data(), static_cast<int>(bytes)) != 1) {
    fail(Code::kIo, "the system's random generator failed");
  }
  return to_hex(random);
}

void ByteWriter::varint(uint64_t value) {
  for (; value >= 0x80; value >>= 7) bytes_.push_back(static_cast<uint8_t>(value | 0x80));
  bytes_.push_back(static_cast<uint8_t>(value));
}

void ByteWriter::sized(ByteView bytes) {
  varint(bytes.size());
  raw(bytes);
}

ByteView ByteReader::raw(uint64_t size) {
  if (size > rest_.size()) {
    fail(Code::kCorrupt, "{} is cut short: {} bytes are needed and {} remain", subject_, size,
         rest_.size());
  }
  const ByteView taken = rest_.first(size);
  rest_ = rest_.subspan(size);
  return taken;
}

uint64_t ByteReader::varint() {
  uint64_t value = 0;
  for (unsigned shift = 0;; shift += 7) {
    const auto byte = fixed<uint8_t>();
    if (shift == 63 && byte > 1) fail(Code::kCorrupt, "{} holds a number over 64 bits", subject_);
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
}

uint64_t ByteReader::varint_at_most(uint64_t limit, std::string_view field) {
  const uint64_t value = varint();
  if (value > limit) {
    fail(Code::kCorrupt, "{} gives {} as {}, over the limit of {}", subject_, field, value, limit);
  }
  return value;
}

size_t ByteReader::count(size_t entry_bytes) {
  const uint64_t value = varint();
  if (value > rest_.size() / entry_bytes) {
    fail(Code::kCorrupt, "{} claims {} entries, which cannot fit in {} bytes", subject_, value,
         rest_.size());
  }
  return value;
}

void ByteReader::expect_end() const {
  if (!rest_.empty()) fail(Code::kCorrupt, "{} has {} spare bytes", subject_, rest_.size());
}

}  // namespace pulse
