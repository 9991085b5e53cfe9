#include "receive/journey.h"

namespace pulse {
namespace {

using Clock = std::chrono::steady_clock;

// Each costs a whole download, so a stream of wrong digests is not tried to its beginning.
constexpr unsigned kMostWrongResults = 3;

}  // namespace

Journey::Journey(History& history, ManifestPtr target, DownloadOptions download, RunOptions run)
    : history_(history),
      target_(std::move(target)),
      download_(std::move(download)),
      run_(std::move(run)),
      router_(history) {
  arrival_.info = target_->info();
}

ManifestPtr Journey::find_version_with(const Hash& digest) {
  const uint64_t oldest = target_->last_full;
  try {
    ManifestPtr manifest = target_;
    while (manifest->target.weights != digest && manifest->version > oldest) {
      uint64_t next = manifest->version - 1;
      const uint64_t cost = target_->patch_bytes - manifest->patch_bytes +
                            kStepCost * (target_->version - manifest->version);
      const uint64_t anchor_cost =
          target_->anchor.bytes + target_->patch_bytes - target_->anchor.patch_bytes;
      if (cost > anchor_cost) {
        next = oldest;  // The base model is worth a look, in case no anchor works.
      } else {
        history_.read_ahead_down(next, target_->version, /*singles=*/2, [&] { return oldest; });
      }
      manifest = history_.manifest(next);
    }
    return manifest->target.weights == digest ? manifest : nullptr;
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    return nullptr;
  }
}

bool Journey::try_seed(const Weights& seed) {
  const ManifestPtr match = find_version_with(read_digest(seed, run_));
  if (!match) return false;
  try {
    const bool same_files = seed.layout()->files_digest() == match->target.files;
    LayoutPtr layout = same_files ? seed.layout() : layout_of(*match);
    if (layout->tensors() != seed.layout()->tensors()) return false;
    hold({Position::of(*match), std::move(layout), &seed, true});
    return true;
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    run_.observer.warn(fmt::format("cannot start from the local copy of version {}: {}",
                                   match->version, error.what()));
    return false;
  }
}

void Journey::use_seed(const Weights& seed, const fs::path& path) {
  if (try_seed(seed)) return;
  run_.observer.warn(fmt::format(
      "the seed {} is not used: it does not have the weights of version {}, or of one that leads "
      "there more cheaply than an anchor",
      quote(path.string()), target_->version));
}

LayoutPtr Journey::layout_of(const Manifest& manifest) {
  while (std::optional<std::vector<Leg>> legs = router_.legs_from_scratch(manifest)) {
    std::erase_if(*legs,
                  [](const Leg& leg) { return leg.base && leg.base->files == leg.target.files; });
    size_t link = 0;
    try {
      LayoutPtr layout;
      for (const auto& index : fetch_indexes(history_.stream().access(), *legs, run_.cancel)) {
        layout = layout_after(layout, *index);
        ++link;
      }
      return layout;
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      const auto* located = dynamic_cast<const LinkError*>(&error);
      router_.avoid((*legs)[located != nullptr ? located->link() : link], error);
    }
  }
  router_.fail_no_route(manifest);
}

void Journey::check_arrival(const Weights& weights, std::span<const uint64_t> crcs,
                            const RunOptions& run) const {
  check_result(weights, crcs, target_->target.weights, target_->sha256, run);
}

std::unique_ptr<Download> Journey::travel(const Attempt& attempt) {
  while (true) {
    const std::optional<Position> held =
        holding_ ? std::optional(holding_->position) : std::nullopt;
    const std::optional<Route> route = router_.plan(*target_, held);
    if (!route) router_.fail_no_route(*target_);
    const std::optional<std::vector<Leg>> legs = router_.legs(*route, held);
    if (!legs) continue;

    const bool from_held = route->start == Route::Start::kHeld;
    const Holding start = from_held ? *holding_ : Holding{};
    std::unique_ptr<Download> download;
    try {
      download = std::make_unique<Download>(history_.stream(), *legs, start.layout, start.weights,
                                            download_, run_.cancel);
      const Clock::time_point planned = Clock::now();
      attempt(*download);
      arrival_.plan = planned - began_;
      arrival_.download = std::max<Seconds>(download->last_arrival() - planned, {});
      arrival_.apply = Clock::now() - planned;
    } catch (const Error& error) {
      if (download) arrival_.downloaded_bytes += download->bytes();
      download.reset();
      recover(*route, *legs, error);
      continue;
    }
    if (!from_held) arrival_.anchor = route->from;
    arrival_.from_seed = start.is_seed;
    arrival_.patches = route->to - route->from;
    arrival_.downloaded_bytes += download->bytes();
    arrival_.lag = lag_of(arrival_.info);
    discard_cache(download_.cache);
    return download;
  }
}

bool Journey::holding_is_damaged() {
  if (!holding_ || holding_->weights == nullptr) return false;
  try {
    holding_->weights->check_unchanged();
    return read_digest(*holding_->weights, run_) != holding_->position.state.weights;
  } catch (const Error& error) {
    if (error.code() != Code::kIo && error.code() != Code::kNotFound) throw;
    return true;
  }
}

// Called while `error` is being handled, which it throws on if no other route can help.
void Journey::recover(const Route& route, std::span<const Leg> legs, const Error& error) {
  const bool from_held = route.start == Route::Start::kHeld;
  const auto* located = dynamic_cast<const LinkError*>(&error);
  const bool may_be_holding = error.code() == Code::kCorrupt || error.code() == Code::kIo ||
                              (error.code() == Code::kNotFound && located == nullptr);
  if (from_held && may_be_holding && holding_is_damaged()) {
    run_.observer.warn(
        fmt::format("the local copy of version {} is damaged, and will be replaced", route.from));
    arrival_.repaired = true;
    drop_holding();
    return;
  }
  if (located != nullptr ? !is_damage(error) : error.code() != Code::kCorrupt) throw;
  if (located != nullptr) {
    router_.avoid(legs[located->link()], error);
  } else if (++wrong_results_ == kMostWrongResults) {
    fail(Code::kCorrupt, "version {} cannot be rebuilt: {}", target_->version, error.what());
  } else if (from_held) {
    // No one link is to blame, so the start is given up.
    drop_holding();
  } else {
    router_.avoid(legs.front(), error);
  }
  run_.observer.warn(
      fmt::format("looking for another route to version {}: {}", target_->version, error.what()));
}

Seconds lag_of(const VersionInfo& info) {
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  return now - Seconds(info.time.time_since_epoch());
}

}  // namespace pulse
