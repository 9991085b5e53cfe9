#pragma once

#include <set>

#include "stream/download.h"
#include "stream/history.h"

// What pins ask to keep, and what garbage collectors have said that they will delete.
namespace pulse {

// A fork pins its parent's version, and has a key of its own, so nobody checks who signed that pin.
inline bool is_fork_pin(std::string_view name) { return name.starts_with("fork-"); }

// Every pin of this stream, by name. One that cannot be read throws, since it may guard anything.
std::map<std::string, VersionRecord> read_pins(History& history, const std::string& stream_id);
// For reports: the names that pin each version. Empty where the store cannot list.
std::map<uint64_t, std::vector<std::string>> pin_names(
    History& history, const std::string& stream_id,
    const std::function<void(const Error&)>& on_unreadable);

struct Announced {
  std::map<std::string, Announcement> by_key;
  std::set<uint64_t> patches;  // Full versions too.
  std::set<uint64_t> anchors;

  static Announced read(History& history);
  [[nodiscard]] bool covers(const VersionPayload& payload) const {
    return (payload.is_anchor ? anchors : patches).contains(payload.version);
  }
};

}  // namespace pulse
