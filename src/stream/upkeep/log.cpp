#include "stream/upkeep/claims.h"

namespace pulse {

void read_log(const Stream& stream, const Trust& trust, std::optional<uint64_t> last,
              const std::function<void(const LogEntry&)>& visit, const RunOptions& run) {
  History history(stream, trust, run.cancel);
  const ManifestPtr head = history.head();
  const auto warn = [&](const Error& error) { run.observer.warn(error.what()); };
  const auto pins = pin_names(history, head->stream, warn);
  const uint64_t floor = read_number(history.store(), keys::kFloor, run.cancel).value_or(0);
  const uint64_t first = head->version + 1 - std::min(head->version + 1, last.value_or(UINT64_MAX));
  for (uint64_t version = first; version <= head->version; ++version) {
    run.cancel.check();
    history.read_ahead_up(version, first, head->version);
    const ManifestPtr manifest = history.manifest(version);
    LogEntry entry{manifest->info()};
    if (const auto names = pins.find(version); names != pins.end()) entry.pins = names->second;
    try {
      if (const auto data =
              manifest->may_have_anchor() ? history.anchor(*manifest) : std::nullopt) {
        entry.anchor_bytes = data->bytes;
        entry.anchor_on_base = data->on_base;
      }
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      warn(error);
    }
    entry.retired = version < floor && entry.pins.empty() && !entry.anchor_bytes;
    visit(entry);
  }
}

}  // namespace pulse
