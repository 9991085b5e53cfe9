#include "fleet/pin_copier.h"

#include "base/parallel.h"
#include "stream/upkeep/claims.h"
#include "stream/upkeep/pin.h"

namespace pulse {
namespace {

constexpr auto kPinKind = VersionRecord::Kind::kPin;

std::string short_hash(ByteView bytes) { return fmt::format("{:.16}", to_hex(sha256(bytes))); }

}  // namespace

std::set<std::string> PinCopier::source_names(const Cancel& cancel) {
  const CopyOptions& options = replica_.options();
  std::set<std::string> names(options.pins.begin(), options.pins.end());
  for (const auto& carried : replica_.carried_pins()) names.insert(carried.first);
  try {
    for (const StoredObject& object :
         replica_.source().access().store->list(std::string(keys::kPins), cancel)) {
      const std::string name = object.key.substr(keys::kPins.size());
      if (keys::is_name(name) && !is_temporary_pin(name)) names.insert(name);
    }
  } catch (const Error& error) {
    if (error.code() != Code::kDenied) throw;
    if (std::exchange(can_list_, false) && options.pins.empty())
      options.observer.warn("the source cannot be listed, so only pins that you name are copied");
  }
  return names;
}

PinCopier::Waiting PinCopier::carry(const Cancel& cancel) {
  const std::lock_guard lock(mutex_);
  const std::set<std::string> sorted = source_names(cancel);
  const std::vector<std::string> names(sorted.begin(), sorted.end());
  const StreamAccess& access = replica_.source().access();
  std::vector<std::optional<StoredRecord>> pins(names.size());
  std::vector<uint8_t> is_readable(names.size());
  parallel_for(names.size(), access.workers(access.transfers), [&](unsigned, size_t item) {
    try {
      pins[item] = StoredRecord::read(replica_.source(), keys::pin(names[item]), kPinKind, cancel);
      if (pins[item] && !is_fork_pin(names[item]))
        check_signer(pins[item]->record.signer, replica_.options().trust.keys, "it");
      is_readable[item] = 1;
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      replica_.note_problem(
          fmt::format("the pin {} cannot be copied: {}", quote(names[item]), error.what()));
    }
  });
  Waiting waiting;
  for (size_t item = 0; item < names.size(); ++item) {
    if (is_readable[item] == 0) continue;
    if (pins[item]) {
      set(names[item], *pins[item], cancel, waiting);
    } else {
      remove(names[item], cancel);
    }
  }
  lacks_data_ = !waiting.for_data.empty();
  return waiting;
}

void PinCopier::set(const std::string& name, const StoredRecord& pin, const Cancel& cancel,
                    Waiting& waiting) {
  const ManifestPtr head = replica_.head();
  const VersionRecord& record = pin.record;
  if (settled_[name] == pin.bytes || record.stream != head->stream) return;
  if (record.version > head->version) {
    waiting.for_versions = true;
    return;
  }
  const std::string hash = short_hash(pin.bytes);
  const std::optional<StoredRecord> own =
      StoredRecord::read_if_sound(replica_.stream(), keys::pin(name), kPinKind, cancel);
  // A pin that was moved in the replica stays until the original's moves again.
  const bool own_stays = own && is_later_pin(own->record, record) &&
                         (replica_.carried_pins()[name] == hash ||
                          may_be_behind(History(replica_.source(), {}, cancel)));
  const bool changes = !own_stays && (!own || own->bytes != pin.bytes);
  History history(replica_.stream(), {}, cancel);
  const ManifestPtr manifest = history.manifest(record.version);
  if (record.name != name || !record.is_about(*manifest))
    return replica_.note_problem(fmt::format("the pin {} is not of this stream", quote(name)));
  try {
    if (changes) {
      replica_.check_claim(cancel);
      replace_pin(history, *manifest, name, pin.bytes);
      replica_.count([&](CopyReport& report) { report.pins.push_back(name); });
    } else if (!own_stays) {
      check_route_survives(history, *manifest);
    }
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound) throw;
    waiting.for_data.insert(record.version);
    return;
  }
  if (!own_stays) replica_.set_carried_pin(name, hash);
  if (changes) replica_.renew_claim(cancel);
  settled_[name] = pin.bytes;
}

void PinCopier::remove(const std::string& name, const Cancel& cancel) {
  settled_.erase(name);
  const std::string carried = replica_.carried_pins()[name];
  if (carried.empty()) return;
  // A source that is gone, or is far behind, has no pins either.
  const ManifestPtr head = replica_.head();
  if (History(replica_.source(), {}, cancel).stored_hash(head->version) != head->hash) return;
  const std::optional<StoredRecord> own =
      StoredRecord::read_if_sound(replica_.stream(), keys::pin(name), kPinKind, cancel);
  if (own && short_hash(own->bytes) == carried) {
    replica_.check_claim(cancel);
    replica_.store().remove(keys::pin(name), cancel);
    replica_.count([&](CopyReport& report) { report.pins.push_back(name); });
  }
  replica_.set_carried_pin(name, "");
}

}  // namespace pulse
