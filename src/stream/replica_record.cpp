#include "stream/replica_record.h"

namespace pulse {
namespace {

constexpr std::string_view kReplicaKind = "replica";
constexpr std::string_view kCarriedPinNote = "pin:";

}  // namespace

std::optional<ReplicaRecord> ReplicaRecord::read(Store& store, const Cancel& cancel) {
  Metadata notes;
  try {
    const std::optional<Bytes> bytes = store.get(keys::kReplica, {kMaxRecordBytes, true}, cancel);
    if (!bytes) return std::nullopt;
    notes = decode_notes(kReplicaKind, *bytes);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
  }
  ReplicaRecord record{notes["stream"], time_in_note(notes["time_ms"]).value_or(UnixTime()),
                       parse_decimal(notes["renewals"]).value_or(0),
                       parse_decimal(notes["source_version"])};
  for (const auto& [name, text] : notes) {
    if (name.starts_with(kCarriedPinNote))
      record.carried_pins[name.substr(kCarriedPinNote.size())] = text;
  }
  return record;
}

void ReplicaRecord::write(Store& store, const Cancel& cancel) const {
  Metadata notes{
      {"stream", stream}, {"time_ms", time_note(time)}, {"renewals", std::to_string(renewals)}};
  if (source_version) notes["source_version"] = std::to_string(*source_version);
  for (const auto& [name, hash] : carried_pins) notes[std::string(kCarriedPinNote) + name] = hash;
  store.put(keys::kReplica, encode_notes(kReplicaKind, notes), false, cancel);
}

bool may_be_behind(const History& history) {
  return !history.stream().access().replicas.empty() ||
         history.store().size(keys::kReplica, history.cancel());
}

void require_original(Store& store, bool takeover, const Cancel& cancel) {
  if (!store.size(keys::kReplica, cancel)) return;
  if (takeover) return store.remove(keys::kReplica, cancel);
  fail(Code::kFenced,
       "the stream at {} is a replica that `pulse copy` keeps; publish to the original, or make "
       "this the original with takeover",
       store.describe());
}

}  // namespace pulse
