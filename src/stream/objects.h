#pragma once

#include "patch/index.h"
#include "stream/access.h"
#include "stream/records.h"

// Reading and writing the immutable objects under data/.
namespace pulse {

constexpr Magic kObjectMagic{"PULSEOB", "an object of a PULSE stream"};

// Retries until the bytes have their size and hash. Throws kNotFound or kCorrupt.
Bytes fetch_object(const StreamAccess& access, const std::string& key,
                   const Payload::Object& expected, const Cancel& cancel);

// Throws kCorrupt unless the index leads from `base` to `target`, and adds up to the payload.
std::shared_ptr<const PatchIndex> fetch_index(const StreamAccess& access, const Payload& payload,
                                              const std::optional<State>& base, const State& target,
                                              const Cancel& cancel);

// Reads a payload's objects, only to check their hashes.
void check_objects(const StreamAccess& access, const Payload& payload,
                   const std::optional<State>& base, const State& target, const Cancel& cancel);
inline void check_patch_objects(const StreamAccess& access, const Manifest& manifest,
                                const Cancel& cancel) {
  check_objects(access, manifest.data, manifest.base, manifest.target, cancel);
}

// Uploads the index of a folder whose parts are already there.
Payload store_index(const StreamAccess& access, const std::string& folder, const PatchIndex& index,
                    const Cancel& cancel);

// Uploads one object, and returns its hash.
Hash store_object(Store& store, const std::string& key, ByteView body, const Cancel& cancel);

// Whether a listing shows all of a payload's bytes.
bool is_listed_whole(Store& store, const Payload& payload, const Cancel& cancel);

}  // namespace pulse
