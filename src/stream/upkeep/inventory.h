#pragma once

#include <set>

#include "stream/history.h"

namespace pulse {

// What a listing shows of the versions up to a head. Later ones may still be uploading.
struct Inventory {
  struct Folder {
    std::string name;
    uint64_t bytes = 0;
    std::vector<std::string> keys;
  };
  using Folders = std::map<uint64_t, std::vector<Folder>>;

  Folders patches;  // Full versions too. A version has several if some tries never committed.
  Folders anchors;
  std::set<uint64_t> records;  // Under anchors/, tombstones included.

  static Inventory take(History& history, uint64_t head);

  [[nodiscard]] bool has_whole(const Payload& payload, uint64_t version) const;
};

}  // namespace pulse
