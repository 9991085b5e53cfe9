#include "stream/neighbours.h"

#include <algorithm>

#include "base/fail.h"
#include "base/file.h"
#include "base/text.h"
#include "store/key.h"

namespace pulse {
namespace {

std::string without_final_slashes(std::string location) {
  while (location.size() > 1 && location.ends_with('/')) location.pop_back();
  return location;
}

// A folder is made absolute now, since the current folder may change before it is used.
std::string plain_location(const std::string& location) {
  if (location.find("://") != std::string::npos) return without_final_slashes(location);
  return without_final_slashes(fs::absolute(location).lexically_normal());
}

// How many slashes a location has up to the end of its bucket or host. Empty if that is not known.
std::optional<ptrdiff_t> slashes_in_root(const std::string& location) {
  const size_t mark = location.find("://");
  if (location.starts_with('/') || mark == std::string::npos) return 0;
  const std::string scheme = lower_case(location.substr(0, mark));
  if (scheme == "hf") return 4;  // hf://buckets/OWNER/NAME
  const bool nests =
      scheme == "s3" || scheme == "gs" || scheme == "http" || scheme == "https" || scheme == "file";
  return nests ? std::optional<ptrdiff_t>(2) : std::nullopt;
}

}  // namespace

bool is_neighbour_name(std::string_view name) {
  constexpr size_t kLongest = 255;
  return name.size() <= kLongest && is_key(name) && name.find('/') == std::string_view::npos;
}

std::string own_name(const std::string& location) {
  const std::string plain = plain_location(location);
  return plain.substr(plain.rfind('/') + 1);
}

std::function<std::shared_ptr<Store>(const std::string&)> neighbours_of(
    const std::string& location) {
  const std::string plain = plain_location(location);
  const std::optional<ptrdiff_t> root = slashes_in_root(plain);
  if (!root || std::ranges::count(plain, '/') <= *root) return nullptr;
  return [folder = plain.substr(0, plain.rfind('/') + 1)](const std::string& name) {
    if (!is_neighbour_name(name)) fail(Code::kCorrupt, "{} cannot name a stream", quote(name));
    return open_store(folder + name);
  };
}

}  // namespace pulse
