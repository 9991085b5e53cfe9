#include "stream/upkeep/pin.h"

#include "base/parallel.h"
#include "stream/router.h"
#include "stream/times.h"
#include "stream/upkeep/claims.h"

namespace pulse {

void check_route_survives(History& history, const Manifest& manifest) {
  const Announced announced = Announced::read(history);
  const StreamAccess& access = history.stream().access();
  Router router(history);
  while (const std::optional<std::vector<VersionPayload>> payloads =
             router.payloads_from_scratch(manifest)) {
    std::vector<uint8_t> sound(payloads->size());
    parallel_for(payloads->size(), access.workers(access.transfers), [&](unsigned, size_t item) {
      const VersionPayload& payload = (*payloads)[item];
      sound[item] = !announced.covers(payload) &&
                    is_listed_whole(history.store(), payload.data, history.cancel());
    });
    const auto lost = std::find(sound.rbegin(), sound.rend(), 0);
    if (lost == sound.rend()) return;
    const VersionPayload& payload = (*payloads)[sound.rend() - lost - 1];
    router.avoid(
        payload,
        Error(Code::kNotFound, fmt::format("the {} of version {} is gone, or about to be collected",
                                           payload.base ? "patch" : "full copy", payload.version)));
  }
  fail(Code::kNotFound, "version {} can no longer be pinned: {}", manifest.version,
       router.first_fault() ? router.first_fault()->what() : "no full copy leads to it");
}

namespace {

// It sorts before the name of any pin that can be moved.
constexpr std::string_view kTemporaryPinPrefix = "--moving-";

ManifestPtr manifest_to_pin(History& history, uint64_t version) {
  require_writable(history.store(), "pin in");
  if (!history.exists(version)) {
    const uint64_t newest = history.head()->version;
    if (version > newest)
      fail(Code::kNotFound, "there is no version {}: the newest is {}", version, newest);
  }
  return history.manifest(version);
}

VersionRecord new_pin(const Manifest& manifest, const std::string& name) {
  VersionRecord record = VersionRecord::about(manifest, VersionRecord::Kind::kPin);
  record.name = name;
  record.time = unix_now();
  return record;
}

// For a pin that this call has created.
void remove_unless_route_survives(History& history, const Manifest& manifest,
                                  const std::string& place) {
  try {
    check_route_survives(history, manifest);
  } catch (const Error& error) {
    // After any other failure the pin stays: it can only keep more, and a second try checks it.
    if (error.code() == Code::kNotFound) history.store().remove(place, history.cancel());
    throw;
  }
}

// A move that was killed leaves its temporary pin, which would keep its version for ever.
void remove_abandoned_pins(History& history) {
  constexpr std::chrono::hours kLongestMove{1};
  for (const StoredObject& object :
       history.store().list(std::string(keys::kPins), history.cancel())) {
    const std::string name = object.key.substr(keys::kPins.size());
    if (!is_temporary_pin(name)) continue;
    try {
      const std::optional<VersionRecord> pin = history.pin(name);
      if (!pin || !pin->time || age_of(*pin->time) < kLongestMove) continue;
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      continue;
    }
    history.store().remove(object.key, history.cancel());
  }
}

}  // namespace

bool is_temporary_pin(std::string_view name) { return name.starts_with(kTemporaryPinPrefix); }

// A temporary pin holds the version until the real one does. A collector reads pins in the order of
// their names, so if it finds the temporary one gone, it then finds the real one moved.
void replace_pin(History& history, const Manifest& manifest, const std::string& name,
                 ByteView body) {
  constexpr size_t kNonceBytes = 8;
  Store& store = history.store();
  const Cancel& cancel = history.cancel();
  const std::string place = keys::pin(name);
  remove_abandoned_pins(history);
  const VersionRecord temporary =
      new_pin(manifest, std::string(kTemporaryPinPrefix) + random_hex(kNonceBytes));
  const std::string temporary_place = keys::pin(temporary.name);
  static_cast<void>(store.create(temporary_place, temporary.encode({}), cancel));
  remove_unless_route_survives(history, manifest, temporary_place);
  const bool is_new = !store.size(place, cancel);
  store.put(place, body, false, cancel);
  store.remove(temporary_place, cancel);
  // A collector's listing can miss both a name that appears and one that vanishes meanwhile.
  if (is_new) remove_unless_route_survives(history, manifest, place);
}

void pin(const Stream& stream, uint64_t version, const std::string& name,
         const std::optional<SigningKey>& key, const Cancel& cancel) {
  const std::string place = keys::pin(name);
  History history(stream, {}, cancel);
  Store& store = history.store();
  const ManifestPtr manifest = manifest_to_pin(history, version);
  const Bytes body = new_pin(*manifest, name).encode(key);
  if (store.create(place, body, cancel))
    return remove_unless_route_survives(history, *manifest, place);

  const std::optional<VersionRecord> standing = history.pin(name);
  if (!standing) fail(Code::kUnavailable, "the pin {} changed meanwhile; try again", quote(name));
  if (!standing->is_about(*manifest)) {
    fail(Code::kInvalidArgument,
         "the pin {} already names version {}{}; move it, or unpin it first", quote(name),
         standing->version, standing->stream == manifest->stream ? "" : " of an earlier stream");
  }
  if (key && standing->signer != key->public_key()) store.put(place, body, false, cancel);
  try {
    check_route_survives(history, *manifest);
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound) throw;
    // One that stood before may be all that keeps a collector from the version.
    fail(error.code(), "{}; the pin {} is left in place", error.what(), quote(name));
  }
}

std::optional<uint64_t> move_pin(const Stream& stream, uint64_t version, const std::string& name,
                                 const std::optional<SigningKey>& key, const Cancel& cancel) {
  if (keys::pin(name).starts_with(std::string(keys::kPins) + '-'))
    fail(Code::kInvalidArgument, "a pin whose name starts with '-' cannot be moved");
  History history(stream, {}, cancel);
  const ManifestPtr manifest = manifest_to_pin(history, version);
  const std::optional<VersionRecord> standing = history.pin(name);
  const std::optional<PublicKey> signer = key ? std::optional(key->public_key()) : std::nullopt;
  // The key of the newest version may have replaced the pin's.
  if (standing && standing->signer && signer != standing->signer &&
      (!signer || signer != history.head()->signer)) {
    fail(Code::kInvalidArgument,
         "the pin {} is signed, and workers that trust its key would refuse this move; give that "
         "key or the trainer's, or unpin it first",
         quote(name));
  }
  VersionRecord record = new_pin(*manifest, name);
  // Replicas are told apart by this, so it must rise even if the clocks disagree.
  if (standing && standing->time)
    record.time = std::max(*record.time, *standing->time + UnixTime::duration(1));
  replace_pin(history, *manifest, name, record.encode(key));
  if (!standing || standing->stream != manifest->stream) return std::nullopt;
  return standing->version;
}

void unpin(const Stream& stream, const std::string& name, const Cancel& cancel) {
  const std::string place = keys::pin(name);
  Store& store = *stream.access().store;
  require_writable(store, "unpin in");
  if (!store.size(place, cancel))
    fail(Code::kNotFound, "{} has no pin {}", stream.describe(), quote(name));
  store.remove(place, cancel);
}

}  // namespace pulse
