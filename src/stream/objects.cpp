#include "stream/objects.h"

namespace pulse {

Bytes fetch_object(const StreamAccess& access, const std::string& key,
                   const Payload::Object& expected, const Cancel& cancel) {
  return with_retries(access, cancel, [&](bool fresh) {
    std::optional<Bytes> bytes = access.store->get(key, {expected.bytes, fresh}, cancel);
    if (!bytes) fail(Code::kNotFound, "the object {} is missing", key);
    if (bytes->size() != expected.bytes) {
      fail(Code::kCorrupt, "the object {} is cut short, at {} of {} bytes", key, bytes->size(),
           expected.bytes);
    }
    if (sha256(*bytes) != expected.hash) {
      fail(Code::kCorrupt, "the object {} is damaged: its SHA-256 is wrong", key);
    }
    return std::move(*bytes);
  });
}

std::shared_ptr<const PatchIndex> fetch_index(const StreamAccess& access, const Payload& payload,
                                              const std::optional<State>& base, const State& target,
                                              const Cancel& cancel) {
  ByteWriter bytes;
  for (size_t piece = 0; piece < payload.index.size(); ++piece) {
    bytes.raw(fetch_object(access, keys::object(payload.folder, keys::index_name(piece)),
                           payload.index[piece], cancel));
  }
  return with_context("the index in " + payload.folder, [&] {
    auto index = std::make_shared<const PatchIndex>(PatchIndex::decode(bytes.view()));
    if (index->base != base || index->target != target || index->weights_only ||
        index->on_base_model != payload.on_base ||
        index->part_bytes() + bytes.size() != payload.bytes) {
      fail(Code::kCorrupt, "it disagrees with the version's manifest");
    }
    for (const Part& part : index->parts) {
      keys::object(payload.folder, part.name);
      if (part.bytes() > kMaxObjectBytes)
        fail(Code::kCorrupt, "it names an object that is too large");
    }
    return index;
  });
}

void check_objects(const StreamAccess& access, const Payload& payload,
                   const std::optional<State>& base, const State& target, const Cancel& cancel) {
  const auto index = fetch_index(access, payload, base, target, cancel);
  for (const Part& part : index->parts) {
    fetch_object(access, keys::object(payload.folder, part.name), {part.bytes(), part.hash},
                 cancel);
  }
}

Hash store_object(Store& store, const std::string& key, ByteView body, const Cancel& cancel) {
  // No other writer uses this name. If the key is taken, an earlier try of this upload succeeded.
  static_cast<void>(store.create(key, body, cancel));
  return sha256(body);
}

Payload store_index(const StreamAccess& access, const std::string& folder, const PatchIndex& index,
                    const Cancel& cancel) {
  const Bytes bytes = index.encode();
  if (bytes.size() > kMaxIndexBytes) {
    fail(Code::kInvalidArgument, "the version's index is over the limit of {} bytes",
         kMaxIndexBytes);
  }
  Payload payload{folder, {}, index.part_bytes() + bytes.size(), index.on_base_model};
  for (uint64_t at = 0, end = 0; at < bytes.size(); at = end) {
    end = next_edge(at, kMaxObjectBytes / 2, bytes.size());
    const std::string key = keys::object(folder, keys::index_name(payload.index.size()));
    payload.index.push_back(
        {end - at,
         store_object(*access.store, key, ByteView(bytes).subspan(at, end - at), cancel)});
  }
  return payload;
}

bool is_listed_whole(Store& store, const Payload& payload, const Cancel& cancel) {
  uint64_t bytes = 0;
  for (const StoredObject& object :
       store.list(fmt::format("{}{}/", keys::kData, payload.folder), cancel)) {
    bytes += object.bytes;
  }
  return bytes == payload.bytes;
}

}  // namespace pulse
