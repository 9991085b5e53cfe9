#include "stream/access.h"

#include <algorithm>
#include <charconv>

#include "base/file.h"
#include "store/key.h"
#include "stream/failover_store.h"
#include "stream/neighbours.h"

namespace pulse {
namespace {

constexpr size_t kVersionDigits = 12;
constexpr size_t kLongestName = 128;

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

Stream Stream::of_replicas(const std::vector<Stream>& places, const Observer& observer) {
  if (places.empty()) fail(Code::kInvalidArgument, "the list of the stream's places is empty");
  if (places.size() == 1) return places[0];
  StreamAccess access = places[0].access();
  access.store = open_failover_store(places, observer);
  access.replicas = places;
  std::vector<Stream> nested = places;
  std::erase_if(nested, [](const Stream& place) { return !place.access().open_neighbour; });
  access.open_neighbour = nullptr;
  if (!nested.empty()) {
    access.open_neighbour = [nested, observer](const std::string& name) {
      std::vector<Stream> neighbours;
      for (const Stream& place : nested)
        neighbours.push_back(with_store(place, place.access().open_neighbour(name)));
      return of_replicas(neighbours, observer).access().store;
    };
  }
  return Stream(std::make_shared<const StreamAccess>(std::move(access)));
}

std::string Stream::describe() const { return access_->store->describe(); }

bool is_stream(const std::string& location) {
  std::error_code absent;
  if (!fs::exists(location, absent)) return location.find("://") != std::string::npos;
  const fs::path folder(location);
  return fs::exists(folder / keys::manifest(0), absent) ||
         (fs::is_directory(folder / keys::kManifests, absent) &&
          fs::is_directory(folder / keys::kData, absent));
}

bool is_place_of(const Stream& stream, const std::string& place) {
  const auto is_there = [&](const Stream& one) {
    std::error_code absent;
    return one.describe() == place || fs::equivalent(one.describe(), place, absent);
  };
  return is_there(stream) || std::ranges::any_of(stream.access().replicas, is_there);
}

Stream with_store(const Stream& stream, std::shared_ptr<Store> store) {
  StreamAccess access = stream.access();
  access.store = std::move(store);
  return Stream(std::make_shared<const StreamAccess>(std::move(access)));
}

namespace keys {

std::string manifest(uint64_t version) { return fmt::format("{}{:012}.json", kManifests, version); }
std::string anchor(uint64_t version) { return fmt::format("{}{:012}.json", kAnchors, version); }
std::string index_name(size_t piece) { return fmt::format("index-{}", piece); }
std::string crc_list(const std::string& folder) { return std::string(kCrcLists) + folder; }

bool is_name(std::string_view name) {
  return name.size() <= kLongestName && !name.starts_with('.') &&
         name.find('/') == std::string::npos && is_key(name);
}

void check_name(const std::string& name, std::string_view subject) {
  if (!is_name(name)) {
    fail(Code::kInvalidArgument,
         "{} cannot name {}: use 1 to {} letters, digits, '.', '_' or '-', with no dot first",
         quote(name), subject, kLongestName);
  }
}

std::string pin(const std::string& name) {
  check_name(name, "a pin");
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
