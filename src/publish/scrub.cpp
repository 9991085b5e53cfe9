#include "publish/scrub.h"

#include "stream/objects.h"

namespace pulse {
namespace {

template <typename Check>
std::optional<std::string> damage_found_by(const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    if (error.code() == Code::kCancelled) throw;
    if (is_unusable(error)) return error.what();
  }
  return std::nullopt;
}

void check_listing(Store& store, const Payload& payload, const Cancel& cancel) {
  if (is_listed_whole(store, payload, cancel)) return;
  fail(Code::kCorrupt, "objects under {}{} are missing or cut short", keys::kData, payload.folder);
}

}  // namespace

std::optional<std::string> scrub_patch(const Stream& stream, const Manifest& manifest,
                                       const Cancel& cancel) {
  constexpr uint64_t kMostToReadBack = 128 * kMiB;
  const StreamAccess& access = stream.access();
  return damage_found_by([&] {
    if (manifest.data.bytes > kMostToReadBack)
      return check_listing(*access.store, manifest.data, cancel);
    check_patch_objects(access, manifest, cancel);
  });
}

std::optional<std::string> scrub_full_copy(History& history, uint64_t version) {
  return damage_found_by([&] {
    const ManifestPtr manifest = history.manifest(version);
    const std::optional<Payload> data =
        manifest->full() ? manifest->data : history.anchor(*manifest);
    if (!data) fail(Code::kNotFound, "the anchor record of version {} is missing", version);
    check_listing(history.store(), *data, history.cancel());
  });
}

}  // namespace pulse
