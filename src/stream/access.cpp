#include "stream/access.h"

#include <charconv>

#include "base/file.h"
#include "store/key.h"
#include "stream/neighbours.h"

namespace pulse {
namespace {

constexpr size_t kVersionDigits = 12;

std::optional<uint64_t> parse_number(std::string_view text) {
  uint64_t number = 0;
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (fault != std::errc() || end != text.data() + text.size() || number > kMaxVersion) {
    return std::nullopt;
  }
  return number;
}

}  // namespace

Stream::Stream(std::shared_ptr<Store> store, unsigned transfers) {
  constexpr unsigned kMostTransfers = 256;
  if (!store) fail(Code::kInvalidArgument, "the stream's store is null");
  if (transfers == 0 || transfers > kMostTransfers) {
    fail(Code::kInvalidArgument, "the number of transfers must be 1 to {}", kMostTransfers);
  }
  access_ = std::make_shared<const StreamAccess>(StreamAccess{std::move(store), transfers});
}

Stream::Stream(const std::string& location, unsigned transfers)
    : Stream(open_store(location), transfers) {
  StreamAccess access = *access_;
  access.open_neighbour = neighbours_of(location);
  access_ = std::make_shared<const StreamAccess>(std::move(access));
}

std::string Stream::describe() const { return access_->store->describe(); }

bool is_stream(const std::string& location) {
  std::error_code absent;
  if (!fs::exists(location, absent)) return location.find("://") != std::string::npos;
  const fs::path folder(location);
  return fs::exists(folder / keys::manifest(0), absent) ||
         (fs::is_directory(folder / "versions", absent) &&
          fs::is_directory(folder / keys::kData, absent));
}

Stream with_store(const Stream& stream, std::shared_ptr<Store> store) {
  StreamAccess access = stream.access();
  access.store = std::move(store);
  return Stream(std::make_shared<const StreamAccess>(std::move(access)));
}

namespace keys {

std::string manifest(uint64_t version) { return fmt::format("versions/{:012}.json", version); }
std::string anchor(uint64_t version) { return fmt::format("{}{:012}.json", kAnchors, version); }
std::string index_name(size_t piece) { return fmt::format("index-{}", piece); }
std::string crc_list(const std::string& folder) { return std::string(kCrcLists) + folder; }

std::string pin(const std::string& name) {
  constexpr size_t kLongest = 128;
  if (name.size() > kLongest || name.starts_with('.') || name.find('/') != std::string::npos ||
      !is_key(name)) {
    fail(Code::kInvalidArgument,
         "{} cannot name a pin: use 1 to {} letters, digits, '.', '_' or '-', with no dot first",
         quote(name), kLongest);
  }
  return std::string(kPins) + name;
}

std::string object(const std::string& folder, const std::string& name) {
  for (const std::string& part : {folder, name}) {
    if (!is_key(part) || part.find('/') != std::string::npos) {
      fail(Code::kCorrupt, "{} cannot be part of an object's name", quote(part));
    }
  }
  return fmt::format("{}{}/{}", kData, folder, name);
}

std::string new_folder(uint64_t version, const std::string& writer) {
  constexpr size_t kNonceBytes = 6;
  return fmt::format("{:012}-{}-{}", version, writer, random_hex(kNonceBytes));
}

std::optional<uint64_t> version_in(std::string_view name) {
  if (name.size() <= kVersionDigits ||
      (name[kVersionDigits] != '-' && name[kVersionDigits] != '.')) {
    return std::nullopt;
  }
  return parse_number(name.substr(0, kVersionDigits));
}

}  // namespace keys

bool is_damage(const Error& error) {
  // A flipped bit can also look like a newer format.
  return error.code() == Code::kNotFound || error.code() == Code::kCorrupt ||
         error.code() == Code::kUnsupported;
}

std::optional<uint64_t> read_number(Store& store, const std::string& key, const Cancel& cancel) {
  try {
    const std::optional<Bytes> bytes = store.get(key, {kKiB, true}, cancel);
    if (!bytes) return std::nullopt;
    const std::string_view text = text_of(*bytes);
    return parse_number(text.substr(0, text.find_first_of("\r\n")));
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    return std::nullopt;
  }
}

Bytes number_bytes(uint64_t number) { return bytes_of(fmt::format("{}\n", number)); }

void require_writable(const Store& store, std::string_view action) {
  if (store.writable()) return;
  fail(Code::kDenied,
       "cannot {} {}, which can only be read; use its folder or its bucket's address", action,
       store.describe());
}

}  // namespace pulse
