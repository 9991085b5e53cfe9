#include "stream/upkeep/claims.h"

#include "stream/upkeep/pin.h"

namespace pulse {
namespace {

void for_each_pin(History& history, const std::string& stream_id,
                  const std::function<void(const VersionRecord&)>& visit,
                  const std::function<void(const Error&)>& on_unreadable) {
  // One after another and in the order of their names, which `replace_pin` relies on.
  for (const StoredObject& object :
       history.store().list(std::string(keys::kPins), history.cancel())) {
    const std::string name = object.key.substr(keys::kPins.size());
    if (!keys::is_name(name)) continue;
    try {
      const bool needs_no_signer = is_fork_pin(name) || is_temporary_pin(name);
      const std::optional<VersionRecord> pin =
          needs_no_signer ? History(history.stream(), {}, history.cancel()).pin(name)
                          : history.pin(name);
      if (pin && pin->stream == stream_id) visit(*pin);
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      on_unreadable(error);
    }
  }
}

}  // namespace

std::map<std::string, VersionRecord> read_pins(History& history, const std::string& stream_id) {
  std::map<std::string, VersionRecord> pins;
  for_each_pin(
      history, stream_id, [&](const VersionRecord& pin) { pins[pin.name] = pin; },
      [](const Error& error) {
        fail(error.code(), "{}; unpin it, and pin it again if it is wanted", error.what());
      });
  return pins;
}

std::map<uint64_t, std::vector<std::string>> pin_names(
    History& history, const std::string& stream_id,
    const std::function<void(const Error&)>& on_unreadable) {
  std::map<uint64_t, std::vector<std::string>> names;
  try {
    for_each_pin(
        history, stream_id,
        [&](const VersionRecord& pin) { names[pin.version].push_back(pin.name); }, on_unreadable);
  } catch (const Error& error) {
    if (error.code() != Code::kDenied) throw;
  }
  return names;
}

Announced Announced::read(History& history) {
  Announced all;
  Store& store = history.store();
  for (const StoredObject& object :
       store.list(std::string(keys::kAnnouncements), history.cancel())) {
    with_retries(history.stream().access(), history.cancel(), [&](bool) {
      const std::optional<Bytes> bytes =
          store.get(object.key, {kMaxRecordBytes, true}, history.cancel());
      if (!bytes) return;
      const Announcement read =
          with_context(object.key + " (delete it once no garbage collection is running)",
                       [&] { return Announcement::decode(*bytes); });
      all.patches.insert(read.patches.begin(), read.patches.end());
      all.anchors.insert(read.anchors.begin(), read.anchors.end());
      all.by_key[object.key] = read;
    });
  }
  return all;
}

}  // namespace pulse
