#include "stream/router.h"

namespace pulse {

void Router::note(const Error& fault) {
  if (!first_fault_) first_fault_ = fault;
}

void Router::avoid(const VersionPayload& payload, const Error& why) {
  note(why);
  if (payload.is_anchor) {
    anchors_[payload.version].reset();
  } else {
    bad_versions_.insert(payload.version);
  }
}

ManifestPtr Router::usable_manifest(uint64_t version) {
  try {
    return history_.manifest(version);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    note(error);
    bad_versions_.insert(version);
    return nullptr;
  }
}

std::optional<uint64_t> Router::anchor_bytes(uint64_t version) {
  if (!anchors_.contains(version)) {
    const ManifestPtr manifest = history_.manifest(version);
    std::optional<VersionPayload> payload;
    try {
      if (std::optional<Payload> data = history_.anchor(*manifest)) {
        payload = VersionPayload::of_anchor(*manifest, std::move(*data));
      }
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      note(error);
    }
    anchors_[version] =
        payload && (!accept_start || accept_start(*payload)) ? payload : std::nullopt;
  }
  const std::optional<VersionPayload>& payload = anchors_[version];
  if (!payload || (payload->data.on_base && avoids_base)) return std::nullopt;
  return payload->data.bytes + (payload->data.on_base ? base_cost : 0);
}

std::optional<Route> Router::plan(const Manifest& target, const std::optional<Position>& held) {
  RouteFacts facts;
  facts.anchor_bytes = [&](uint64_t version) { return anchor_bytes(version); };
  facts.version = [&](uint64_t version) -> std::optional<RouteFacts::Version> {
    // The walk most likely ends at the anchor that the later version knew of.
    history_.read_ahead_down(version, target.version, /*singles=*/1,
                             [&] { return history_.manifest(version + 1)->anchor.version; });
    const ManifestPtr manifest = usable_manifest(version);
    if (!manifest) return std::nullopt;
    RouteFacts::Version stored{manifest->full(), manifest->may_have_anchor()};
    if (stored.full && accept_start && !bad_versions_.contains(version) &&
        !accept_start(VersionPayload::of_version(*manifest))) {
      bad_versions_.insert(version);
    }
    if (!bad_versions_.contains(version) && !(manifest->data.on_base && avoids_base))
      stored.bytes = manifest->data.bytes;
    return stored;
  };

  std::optional<HeldRoute> open;
  if (held && held->version >= target.last_full && held->version <= target.version &&
      held->patch_bytes <= target.patch_bytes &&
      bad_versions_.upper_bound(held->version) == bad_versions_.upper_bound(target.version)) {
    open = HeldRoute{held->version, target.patch_bytes - held->patch_bytes};
  }
  return plan_route(target.version, open,
                    target.anchor.bytes + (target.anchor.on_base ? base_cost : 0), facts);
}

std::optional<std::vector<VersionPayload>> Router::payloads(const Route& route,
                                                            const std::optional<Position>& held) {
  std::vector<VersionPayload> found;
  Position last =
      route.start == Route::Start::kHeld ? *held : Position::of(*history_.manifest(route.from));
  if (route.start == Route::Start::kAnchor) found.push_back(*anchors_.at(route.from));
  if (route.start == Route::Start::kFullVersion) {
    found.push_back(VersionPayload::of_version(*history_.manifest(route.from)));
  }
  history_.prefetch(route.from + 1, route.to);
  for (uint64_t version = route.from + 1; version <= route.to; ++version) {
    const ManifestPtr manifest = usable_manifest(version);
    if (!manifest) return std::nullopt;
    found.push_back(VersionPayload::of_version(*manifest));
    if (manifest->stream != last.stream || manifest->previous != last.manifest ||
        manifest->base != last.state) {
      avoid(found.back(),
            Error(Code::kCorrupt,
                  fmt::format("version {} does not follow from version {}", version, version - 1)));
      return std::nullopt;
    }
    last = Position::of(*manifest);
  }
  return found;
}

std::optional<std::vector<VersionPayload>> Router::payloads_from_scratch(const Manifest& target) {
  while (const std::optional<Route> route = plan(target)) {
    if (std::optional<std::vector<VersionPayload>> found = payloads(*route)) return found;
  }
  return std::nullopt;
}

void Router::fail_no_route(const Manifest& target) {
  const std::optional<uint64_t> floor =
      read_number(history_.store(), keys::kFloor, history_.cancel());
  const Code cause = first_fault_ ? first_fault_->code() : Code::kNotFound;
  if (floor > target.version && cause == Code::kNotFound) {
    fail(
        Code::kNotFound,
        "version {} has been removed by garbage collection, which keeps those from {} on, and pins",
        target.version, *floor);
  }
  fail(cause == Code::kNotFound ? Code::kCorrupt : cause, "version {} cannot be rebuilt: {}",
       target.version, first_fault_ ? first_fault_->what() : "no full copy leads to it");
}

}  // namespace pulse
