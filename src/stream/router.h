#pragma once

#include <set>

#include "stream/download.h"
#include "stream/history.h"
#include "stream/route.h"

namespace pulse {

// Plans routes from a stream's records, avoiding whatever has been found unusable.
class Router {
 public:
  explicit Router(History& history) : history_(history) {}

  // Lets the caller turn down an anchor or a full version that the records offer.
  std::function<bool(const VersionPayload&)> accept_start;
  // What a start that is a patch on the base model costs besides its own bytes.
  uint64_t base_cost = 0;
  bool avoids_base = false;

  // `held` is a version of the target's stream that the reader has.
  std::optional<Route> plan(const Manifest& target, const std::optional<Position>& held = {});
  // What to download for a route. Empty if one of its manifests is unusable or does not follow from
  // the one before. The next plan then avoids that version.
  std::optional<std::vector<VersionPayload>> payloads(const Route& route,
                                                      const std::optional<Position>& held = {});
  // What to download for a reader that holds nothing. It plans again until it has a sound route,
  // and is empty if there is none.
  std::optional<std::vector<VersionPayload>> payloads_from_scratch(const Manifest& target);

  // Keeps later plans from using this patch or full copy.
  void avoid(const VersionPayload& payload, const Error& why);
  // The first thing that was found unusable.
  [[nodiscard]] const std::optional<Error>& first_fault() const { return first_fault_; }
  // Throws why the target cannot be reached.
  [[noreturn]] void fail_no_route(const Manifest& target);

 private:
  ManifestPtr usable_manifest(uint64_t version);
  std::optional<uint64_t> anchor_bytes(uint64_t version);
  void note(const Error& fault);

  History& history_;
  std::set<uint64_t> bad_versions_;  // Their patch or full copy cannot be used.
  std::map<uint64_t, std::optional<VersionPayload>> anchors_;
  std::optional<Error> first_fault_;
};

}  // namespace pulse
