#include "store/listing.h"

#include <map>

#include "store/key.h"

namespace pulse {

std::vector<StoredObject> objects_under(const std::string& root, const std::string& prefix,
                                        const std::vector<StoredObject>& listed) {
  std::map<std::string, uint64_t> sizes;
  for (const StoredObject& object : listed) {
    if (object.key.starts_with(root + prefix)) sizes[object.key.substr(root.size())] = object.bytes;
  }
  std::vector<StoredObject> objects;
  for (const auto& [key, bytes] : sizes) {
    if (is_key(key)) objects.push_back({key, bytes});
  }
  return objects;
}

}  // namespace pulse
