#include "receive/catch_up.h"

#include "receive/base_search.h"
#include "receive/seed.h"
#include "receive/seed_match.h"
#include "stream/router.h"

namespace pulse {
namespace {

using Clock = std::chrono::steady_clock;

// How many routes may end in a wrong digest before giving up. Each costs a whole download.
constexpr unsigned kMostWrongResults = 3;

// Follows the cheapest route from `known`, and reads only the indexes that change a file.
LayoutPtr layout_by_route(History& history, Router& router, const Manifest& manifest,
                          const Holding& known) {
  while (const std::optional<Route> route = router.plan(manifest, known.position)) {
    std::optional<std::vector<VersionPayload>> payloads = router.payloads(*route, known.position);
    if (!payloads) continue;
    std::erase_if(*payloads, [](const VersionPayload& payload) {
      return payload.base && payload.base->files == payload.target.files;
    });
    size_t link = 0;
    try {
      LayoutPtr layout = route->start == Route::Start::kHeld ? known.layout : nullptr;
      for (const auto& index :
           fetch_indexes(history.stream().access(), *payloads, history.cancel())) {
        layout = layout_after(layout, *index);
        ++link;
      }
      return layout;
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      const auto* located = dynamic_cast<const LinkError*>(&error);
      router.avoid((*payloads)[located != nullptr ? located->link() : link], error);
    }
  }
  router.fail_no_route(manifest);
}

bool have_their_crcs(const Weights& weights, const Extents& tensors, const RunOptions& run) {
  std::vector<Range> ranges;
  for (const Extent& tensor : tensors) ranges.push_back(tensor.range);
  const size_t count = weights.layout()->tensors().size();
  return read_range_crcs(weights, ranges, count, run) == range_crcs(tensors, count);
}

bool starts_on_base(std::span<const VersionPayload> payloads) {
  return !payloads.empty() && payloads[0].data.on_base;
}

// The state of one call of `catch_up`.
class CatchUp {
 public:
  CatchUp(Holder& holder, History& history, ManifestPtr target, const CatchUpOptions& options)
      : holder_(holder),
        history_(history),
        target_(std::move(target)),
        options_(options),
        run_(options.run),
        router_(history) {
    result_.arrival.info = target_->info();
  }

  CaughtUp run();

 private:
  enum class Origin : uint8_t { kKnown, kMatchedByDigest, kNamedSeed };

  void find_start();
  bool start_from_seed(const std::shared_ptr<const Weights>& seed);
  bool match_by_digest(const std::shared_ptr<const Weights>& weights, const Hash& digest);
  BaseSearch& base();
  bool is_base(const std::shared_ptr<const Weights>& weights, BaseSearch::Source source);
  bool gather_base();
  LayoutPtr layout_of(const Manifest& manifest) {
    return layout_by_route(history_, router_, manifest, {});
  }
  void follow_route(const Route& route, const std::vector<VersionPayload>& payloads);
  bool start_is_damaged();
  void recover(const Route& route, std::span<const VersionPayload> payloads, const Error& error);

  Holder& holder_;
  History& history_;
  ManifestPtr target_;
  const CatchUpOptions& options_;
  const RunOptions& run_;
  Router router_;
  Holding start_;  // The weights to start from. With no position, there are none.
  Origin origin_ = Origin::kKnown;
  std::shared_ptr<const Weights> held_;  // The holder's, in which the base may be found.
  std::optional<BaseSearch> base_;
  std::optional<BaseUnavailable> base_failure_;
  unsigned wrong_results_ = 0;
  Clock::time_point began_ = Clock::now();
  CaughtUp result_;
};

// The search for the stream's base, begun at the first need of it. Throws BaseUnavailable.
BaseSearch& CatchUp::base() {
  if (base_) return *base_;
  const BaseModel& model = target_->base_model.value();
  try {
    BaseTable table = fetch_base_table(history_.stream().access(), model, run_.cancel);
    result_.arrival.downloaded_bytes += model.table.bytes;
    return base_.emplace(history_.stream(), model, std::move(table), options_);
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    throw BaseUnavailable(
        Code::kCorrupt,
        fmt::format("the table of the stream's base cannot be read: {}", error.what()));
  }
}

// Whether these are the base's weights, which the newest anchor needs.
bool CatchUp::is_base(const std::shared_ptr<const Weights>& weights, BaseSearch::Source source) {
  if (!target_->base_model || !target_->anchor.on_base) return false;
  try {
    return base().take_unless_any_differs(weights, source);
  } catch (const BaseUnavailable&) {
    return false;
  }
}

void CatchUp::find_start() {
  if (std::optional<Holding> own = holder_.holding([&] { return layout_of(*target_); })) {
    if (!own->only) held_ = own->weights;
    if (own->position) {
      start_ = *std::move(own);
      return;
    }
    if (is_base(own->weights, BaseSearch::Source::kHeld)) {
      if (base().missing_bytes() == 0) return;
    } else if (match_by_digest(own->weights, read_digest(*own->weights, run_))) {
      origin_ = Origin::kMatchedByDigest;
      return holder_.matched_version(*start_.layout);
    }
  }
  const fs::path& seed = options_.seed;
  if (seed.empty() || only_names_base(seed, target_->base_model)) return;
  if (!is_stream_seed(seed) && start_from_seed(open_seed(seed, run_))) return;
  // A fork's seed may be of use to its parent.
  if (options_.forks_followed > 0 ||
      (target_->base_model && target_->base_model->kind == BaseModel::Kind::kStream)) {
    return;
  }
  run_.observer.warn(fmt::format(
      "the seed {} is not used: {}", quote(seed.string()),
      is_stream_seed(seed) ? "it is a stream, and this one is not a fork"
      : !holder_.starts_from_seed()
          ? "a subscriber with no mirror takes only the stream's base from a seed"
          : fmt::format(
                "it does not have the weights of version {}, or of one that leads there more "
                "cheaply than an anchor",
                target_->version)));
}

// Returns whether the seed is of use, as the base or as a version.
bool CatchUp::start_from_seed(const std::shared_ptr<const Weights>& seed) {
  if (is_base(seed, BaseSearch::Source::kSeed)) return true;
  const bool may_be_version = holder_.starts_from_seed() && !options_.download.on_demand;
  std::vector<uint64_t> crcs;
  if (may_be_version) {
    origin_ = Origin::kNamedSeed;
    crcs = read_crcs(*seed, run_);
    if (match_by_digest(seed, weights_digest(*seed->layout(), crcs))) return true;
  }
  if (base_ && base_->take(seed, BaseSearch::Source::kSeed) > base_->missing_bytes()) return true;
  try {
    if (const auto match = may_be_version ? match_in_part(history_, target_, seed, crcs, options_)
                                          : std::nullopt) {
      start_ = match->start;
      result_.arrival.downloaded_bytes += match->downloaded_bytes;
      run_.observer.note(fmt::format("the seed gives {} of the {} tensors of version {}",
                                     match->matched_tensors, start_.layout->tensors().size(),
                                     start_.position->version));
      return true;
    }
  } catch (const Error& error) {
    // The routes from an anchor meet the same fault, and report it.
    if (!is_unusable(error) && error.code() != Code::kWrongBase) throw;
  }
  return base_ && base_->tensors_from(BaseSearch::Source::kSeed) > 0;
}

// Starts from the weights if they are the target's, or those of a version that leads to it more
// cheaply than an anchor does.
bool CatchUp::match_by_digest(const std::shared_ptr<const Weights>& weights, const Hash& digest) {
  const Weights& seed = *weights;
  const ManifestPtr match = find_version_with(history_, target_, digest);
  if (!match) return false;
  try {
    const bool same_files = seed.layout()->files_digest() == match->target.files;
    LayoutPtr layout = same_files ? seed.layout() : layout_of(*match);
    if (layout->tensors() != seed.layout()->tensors()) return false;
    start_ = {Position::of(*match), std::move(layout), weights};
    return true;
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    run_.observer.warn(fmt::format("cannot start from the local copy of version {}: {}",
                                   match->version, error.what()));
    return false;
  }
}

// Finds the base for a route that starts on it. If it returns false, it has told the router more,
// and the route must be planned again.
bool CatchUp::gather_base() {
  try {
    BaseSearch& search = base();
    if (held_) search.take(held_, BaseSearch::Source::kHeld);
    if (const auto kept = holder_.kept_base()) search.take(kept, BaseSearch::Source::kOther);
    search.search_this_machine();
    if (start_.position && search.missing_bytes() > router_.base_cost) {
      router_.base_cost = search.missing_bytes();
      return false;
    }
    search.search_everywhere();
    result_.arrival.downloaded_bytes += search.take_downloaded_bytes();
    return true;
  } catch (const BaseUnavailable& error) {
    base_failure_ = error;
    router_.avoids_base = true;
    return false;
  }
}

CaughtUp CatchUp::run() {
  // Even a base that is at hand must be read and verified, and a live model is then written whole.
  // A reader that is only some steps behind should take the patches.
  constexpr uint64_t kReadsPerDownload = 16;
  find_start();
  if (target_->base_model && start_.position && origin_ == Origin::kKnown)
    router_.base_cost = target_->base_model->bytes / kReadsPerDownload;
  while (true) {
    const std::optional<Route> route = router_.plan(*target_, start_.position);
    if (!route && base_failure_) throw BaseUnavailable(*base_failure_);
    if (!route) router_.fail_no_route(*target_);
    const std::optional<std::vector<VersionPayload>> payloads =
        router_.payloads(*route, start_.position);
    if (!payloads || (starts_on_base(*payloads) && !gather_base())) continue;
    try {
      follow_route(*route, *payloads);
      return std::move(result_);
    } catch (const Error& error) {
      if (result_.download) result_.arrival.downloaded_bytes += result_.download->bytes();
      result_.download.reset();
      if (holder_.overwrote_holding()) {
        if (origin_ != Origin::kNamedSeed) start_ = {};
        held_.reset();
        if (base_) base_->forget_held();
      }
      recover(*route, *payloads, error);
    }
  }
}

void CatchUp::follow_route(const Route& route, const std::vector<VersionPayload>& payloads) {
  const bool from_held = route.start == Route::Start::kHeld;
  Holding start = from_held ? start_ : Holding{};
  DownloadOptions download = options_.download;
  const bool on_base = starts_on_base(payloads);
  const size_t held_base_tensors = on_base ? base_->tensors_from(BaseSearch::Source::kHeld) : 0;
  if (on_base) download.base_model = base_->tensors();
  if (held_base_tensors > 0) start = {std::nullopt, held_->layout(), held_};
  result_.base = start.weights;
  result_.download =
      std::make_unique<Download>(history_.stream(), payloads, start.layout, start.weights.get(),
                                 std::move(download), run_.cancel);
  const bool holds_only_base =
      held_base_tensors > 0 && held_base_tensors == start.layout->tensors().size();
  if (holds_only_base) holder_.matched_version(*result_.download->replay().layout());
  const Clock::time_point planned = Clock::now();
  result_.staged = stage_verified(holder_, *result_.download, *target_, run_);
  // A tensor from another place shows that the base has been kept already, or is in the stream.
  if (holds_only_base && !can_be_downloaded(*target_->base_model) &&
      base_->tensors_from(BaseSearch::Source::kOther) == 0) {
    holder_.keep_base(run_.observer);
  }

  Arrival& arrival = result_.arrival;
  if (!from_held) arrival.anchor = route.from;
  result_.from_named_seed = on_base ? base_->tensors_from(BaseSearch::Source::kSeed) > 0
                                    : from_held && origin_ == Origin::kNamedSeed;
  arrival.from_seed =
      result_.from_named_seed || holds_only_base || (from_held && origin_ != Origin::kKnown);
  arrival.patches = route.to - route.from;
  arrival.downloaded_bytes += result_.download->bytes();
  arrival.plan = planned - began_;
  arrival.download = std::max<Seconds>(result_.download->last_arrival() - planned, {});
  arrival.apply = Clock::now() - planned;
  arrival.lag = lag_of(arrival.info);
  discard_cache(options_.download.cache);
}

bool CatchUp::start_is_damaged() {
  if (!start_.weights) return false;
  try {
    start_.weights->check_unchanged();
    if (start_.only) return !have_their_crcs(*start_.weights, *start_.only, run_);
    return read_digest(*start_.weights, run_) != start_.position->state.weights;
  } catch (const Error& error) {
    if (error.code() != Code::kIo && error.code() != Code::kNotFound) throw;
    return true;
  }
}

// Changes the start or the router so that the next plan avoids the cause of `error`. Call it from a
// catch block: it rethrows if no other route can help.
void CatchUp::recover(const Route& route, std::span<const VersionPayload> payloads,
                      const Error& error) {
  const bool from_held = route.start == Route::Start::kHeld;
  const auto* located = dynamic_cast<const LinkError*>(&error);
  const bool may_be_holding = error.code() == Code::kCorrupt || error.code() == Code::kIo ||
                              (error.code() == Code::kNotFound && located == nullptr);
  if (from_held && may_be_holding && start_is_damaged()) {
    run_.observer.warn(
        fmt::format("the local copy of version {} is damaged, and will be replaced", route.from));
    result_.arrival.repaired = true;
    start_ = {};
    return;
  }
  if (located != nullptr ? !is_damage(error) : error.code() != Code::kCorrupt) throw;
  if (located != nullptr) {
    router_.avoid(payloads[located->link()], error);
  } else if (++wrong_results_ == kMostWrongResults) {
    fail(Code::kCorrupt, "version {} cannot be rebuilt: {}", target_->version, error.what());
  } else if (from_held) {
    // No single patch is to blame, so try without the weights that the route started from.
    start_ = {};
  } else {
    router_.avoid(payloads.front(), error);
  }
  run_.observer.warn(
      fmt::format("looking for another route to version {}: {}", target_->version, error.what()));
}

}  // namespace

CaughtUp catch_up(Holder& holder, History& history, const ManifestPtr& version,
                  const CatchUpOptions& options) {
  return CatchUp(holder, history, version, options).run();
}

LayoutPtr fetch_layout(History& history, const Manifest& version, const Holding& known) {
  Router router(history);
  return layout_by_route(history, router, version, known);
}

Seconds lag_of(const VersionInfo& info) {
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  return now - Seconds(info.time.time_since_epoch());
}

}  // namespace pulse
