#include "stream/place_health.h"

#include <algorithm>
#include <numeric>

#include "stream/timed_stream.h"

namespace pulse {
namespace {

// The stream's id, or "" if that cannot be read. Empty if there is no stream.
std::optional<std::string> stream_id_in(Store& store, const Cancel& cancel) {
  try {
    const std::optional<Bytes> first =
        store.get(keys::manifest(0), {kMaxRecordBytes, true}, cancel);
    if (first) return Manifest::decode(*first).stream;
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    return "";
  }
  return store.size(keys::kLatest, cancel) ? std::optional<std::string>("") : std::nullopt;
}

}  // namespace

void PlaceHealth::watch(const std::vector<Stream>& streams) {
  const std::lock_guard lock(mutex_);
  if (pool_) return;
  for (const Stream& stream : streams) places_.push_back({stream});
  pool_.emplace(streams[0].access().workers(static_cast<unsigned>(streams.size())));
}

// The limit doubles with each silence in a row, so that a place which is merely slow is not cut off
// for ever.
void PlaceHealth::ask_within_limit(Place& place, const std::function<void(Store&)>& request) {
  constexpr Seconds kFirstSilence{5};
  constexpr unsigned kMostDoublings = 3;
  // A simulation has no real clock, and must start no threads.
  if (place.stream.access().deferred) return request(*place.stream.access().store);
  std::unique_lock lock(mutex_);
  const unsigned silences = place.silences;
  lock.unlock();
  Outage unreported({});
  const TimedStream timed(place.stream, {SteadyTime(), kFirstSilence * (1U << silences)},
                          unreported);
  try {
    request(*timed.stream().access().store);
  } catch (const Error&) {
    lock.lock();
    if (timed.fell_silent()) place.silences = std::min(silences + 1, kMostDoublings);
    throw;
  }
}

void PlaceHealth::ask(size_t number, const Cancel& cancel,
                      const std::function<void(Store&)>& request) {
  try {
    ask_within_limit(places_[number], request);
  } catch (const Error& error) {
    // A refusal may be for this key alone. The next check shows whether it is for all.
    if (!cancel.cancelled() && !is_unusable(error) && error.code() != Code::kDenied)
      set(places_[number], Health::kDown, error.what());
    throw;
  }
}

PlaceHealth::Health PlaceHealth::known(size_t number) {
  const std::lock_guard lock(mutex_);
  return places_[number].health;
}

PlaceHealth::Health PlaceHealth::of(size_t number, const Cancel& cancel) {
  if (known(number) == Health::kUnknown) check(number, cancel);
  return known(number);
}

std::vector<size_t> PlaceHealth::ranked(bool stale_will_do, const Cancel& cancel,
                                        const Observer& observer) {
  for (size_t number = 0; number < places_.size(); ++number) {
    check_again_if_due(number, cancel);
    if (of(number, cancel) == Health::kLive) break;
  }
  std::vector<size_t> order(places_.size());
  std::iota(order.begin(), order.end(), 0);
  const auto rank = [this](Health as_good_as_live) {
    return [this, as_good_as_live](size_t number) {
      return std::pair(std::max(places_[number].health, as_good_as_live), number);
    };
  };
  std::unique_lock lock(mutex_);
  std::ranges::sort(order, {}, rank(stale_will_do ? Health::kStale : Health::kLive));
  const size_t best = std::ranges::min(order, {}, rank(Health::kLive));
  if (places_[best].health > Health::kStale || std::exchange(best_, best) == best) return order;
  const std::string why = best == 0 ? "again" : "for now: " + places_[0].cause;
  lock.unlock();
  observer.warn(fmt::format("reading from {} {}", places_[best].stream.describe(), why));
  return order;
}

bool PlaceHealth::differ(size_t number, size_t other, const Cancel& cancel) {
  of(number, cancel);
  of(other, cancel);
  std::unique_lock lock(mutex_);
  const std::string& id = places_[number].id;
  if (id.empty() || places_[other].id.empty() || id == places_[other].id) return false;
  lock.unlock();
  // `ranked` never looks again at a place behind a live one.
  check_again_if_due(number, cancel);
  return true;
}

void PlaceHealth::note_lacking(size_t number, const std::string& key) {
  const std::lock_guard lock(mutex_);
  places_[number].lacking = std::max(places_[number].lacking, key);
}

void PlaceHealth::set(Place& place, Health health, std::string cause) {
  const std::lock_guard lock(mutex_);
  // The longer limit stays until the place has passed two checks in a row.
  if (health != Health::kDown && place.health != Health::kDown) place.silences = 0;
  place.health = health;
  place.cause = std::move(cause);
  place.checked = place.now();
}

// The copier's clock is used only at first sight. After that, any change shows that it runs.
Seconds PlaceHealth::time_since_renewal(Place& place, const ReplicaRecord& record) {
  const std::lock_guard lock(mutex_);
  if (place.renewals != record.renewals) {
    const Seconds age = place.renewals ? Seconds(0) : age_of(record.time);
    place.renewed = place.now() - std::max(age, Seconds(0));
    place.renewals = record.renewals;
  }
  return place.now() - place.renewed;
}

void PlaceHealth::check(size_t number, const Cancel& cancel) {
  Place& place = places_[number];
  std::optional<ReplicaRecord> record;
  std::optional<std::string> id;
  bool is_overtaken = false;
  std::unique_lock lock(mutex_);
  const std::string lacking = place.lacking;
  lock.unlock();
  try {
    ask_within_limit(place, [&](Store& store) {
      record = ReplicaRecord::read(store, cancel);
      id = record ? record->stream : stream_id_in(store, cancel);
      // A replica that is being kept up will soon have it.
      is_overtaken = !record && !lacking.empty() && !store.size(lacking, cancel);
    });
  } catch (const Error& error) {
    cancel.check();
    return set(place, Health::kDown, error.what());
  }
  const std::string where = place.stream.describe();
  lock.lock();
  const bool is_same_stream = std::exchange(place.id, id.value_or("")) == id;
  if (!is_same_stream) place.lacking.clear();
  lock.unlock();
  if (!id) return set(place, Health::kEmpty, "there is no stream at " + where);
  if (record && time_since_renewal(place, *record) > ReplicaRecord::kLifetime)
    return set(place, Health::kStale, "nothing is being copied to " + where);
  if (is_overtaken && is_same_stream)
    return set(place, Health::kStale, where + " lacks a version that another place has");
  set(place, Health::kLive, "");
}

// In the background, since a place that is down may take long to show it.
void PlaceHealth::check_again_if_due(size_t number, const Cancel& cancel) {
  Place& place = places_[number];
  std::unique_lock lock(mutex_);
  if (place.health == Health::kUnknown || !place.checking.done() ||
      place.now() - place.checked < ReplicaRecord::kRenewalPeriod) {
    return;
  }
  if (!place.stream.access().deferred) {
    place.checking = pool_->submit([this, number] { check(number, stop_); });
    return;
  }
  lock.unlock();
  check(number, cancel);
}

}  // namespace pulse
