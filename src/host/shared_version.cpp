#include "host/shared_version.h"

#include <malloc.h>

#include <algorithm>

#include "base/fail.h"

namespace pulse::host {
namespace {

// The length of one try, after which the rank hears of an outage.
constexpr Seconds kTryTime{3};

SteadyTime now() { return std::chrono::steady_clock::now(); }

SubscriberOptions without_mirror(SubscriberOptions options) {
  options.base = SubscriberOptions::Base::kNone;
  options.mirror.clear();
  options.reader.seed.clear();
  return options;
}

SubscriberOptions warning_to(SubscriberOptions options, std::mutex& mutex,
                             std::vector<std::string>& warnings) {
  options.reader.observer.on_warning = [&](const std::string& warning) {
    constexpr size_t kMostKept = 20;
    const std::scoped_lock lock(mutex);
    if (warnings.size() < kMostKept) warnings.push_back(warning);
  };
  return options;
}

bool has_all(const std::set<std::string>& names, const std::vector<std::string>& wanted) {
  return std::ranges::all_of(wanted, [&](const std::string& name) { return names.contains(name); });
}

}  // namespace

// The right to use the subscribers, which one thread has at a time, with the mutex unlocked.
class SharedVersion::StoreTurn {
 public:
  StoreTurn(SharedVersion& shared, Lock& lock) : shared_(shared), lock_(lock) {
    shared.store_in_use_ = true;
    lock.unlock();
  }
  StoreTurn(const StoreTurn&) = delete;
  StoreTurn& operator=(const StoreTurn&) = delete;
  ~StoreTurn() {
    lock_.lock();
    shared_.store_in_use_ = false;
    shared_.changed_.notify_all();
  }

 private:
  SharedVersion& shared_;
  Lock& lock_;
};

bool SharedVersion::Staged::builds_on(const std::optional<VersionId>& held) const {
  const std::optional<Position>& from = update.impl().from;
  return from && changes && held == VersionId::of(*from);
}

void SharedVersion::Staged::pack(unsigned threads) {
  close_groups();
  const std::unique_ptr<StagedChanges> lists =
      std::move(update.impl().contents->version.staged->decoded.changes);
  if (lists) changes.emplace(*lists, decoded().layout(), threads);
}

void SharedVersion::Staged::close_groups() const {
  if (decoded().replay != nullptr) decoded().replay->close_groups();
  // The heap would otherwise keep what the groups and the download's threads had.
  ::malloc_trim(0);
}

SharedVersion::SharedVersion(const Stream& stream, SubscriberOptions options, Seconds lease_time)
    : lease_time_(lease_time),
      mirror_was_asked_for_(!options.mirror.empty() || !options.reader.seed.empty()),
      mirror_lasts_(!options.mirror.empty()),
      mirrored_(stream, warning_to(options, mutex_, warnings_)),
      unmirrored_(stream, warning_to(without_mirror(std::move(options)), mutex_, warnings_)) {
  mirrored_.impl().share_mirror();
  unmirrored_.impl().want_listed_crcs();
}

SharedVersion::Rank& SharedVersion::join() {
  const Lock lock(mutex_);
  return ranks_.emplace_back();
}

void SharedVersion::leave(Rank& rank) {
  const Lock lock(mutex_);
  ranks_.remove_if([&](const Rank& other) { return &other == &rank; });
  changed_.notify_all();
}

void SharedVersion::want(Rank& rank, std::vector<std::string> tensors) {
  const Lock lock(mutex_);
  rank = {std::move(tensors)};
  changed_.notify_all();
}

std::optional<Description> SharedVersion::describe(uint64_t version, const Cancel& cancel) {
  Lock lock(mutex_);
  changed_.wait(lock, [&] { return !store_in_use_; });
  const StoreTurn turn(*this, lock);
  Subscriber::Impl& subscriber = unmirrored_.impl();
  auto found = subscriber.preview({version}, kTryTime, false, cancel);
  if (found && (!described_ || described_->first != found->manifest->hash)) {
    found = subscriber.preview({version}, kTryTime, true, cancel);
    if (found)
      described_ = {found->manifest->hash, Description::of(*found->manifest, *found->layout)};
  }
  return found && described_ ? std::optional(described_->second) : std::nullopt;
}

bool SharedVersion::suits(const Rank& rank, const StageRequest& request) const {
  if (!staged_) return false;
  if (staged_->mirror != nullptr) return has_all(staged_->mirrored, rank.tensors);
  return request.needs_no_mirror &&
         (staged_->builds_on(request.held) || !staged_->changes || request.held == staged_->id());
}

SteadyTime SharedVersion::last_lease_end() const {
  SteadyTime last;
  for (const Rank& rank : ranks_) last = std::max(last, rank.lease_end);
  return last;
}

const SharedVersion::Staged* SharedVersion::give(Rank& rank) {
  rank.given = staged_;
  rank.lease_end = SteadyTime::max();
  return staged_.get();
}

const SharedVersion::Staged* SharedVersion::stage(Rank& rank, const StageRequest& request,
                                                  const Cancel& cancel) {
  release(rank);
  Lock lock(mutex_);
  rank.needs_mirror = !request.needs_no_mirror;
  while (true) {
    cancel.check();
    if (suits(rank, request) && staged_->id().number == request.version &&
        staged_->update.impl().position.state.weights == request.digest) {
      return give(rank);
    }
    if (store_in_use_) {
      changed_.wait(lock);
      continue;
    }
    uint64_t version = request.version;
    if (request.or_later && staged_ && staged_->mirror != nullptr) {
      version = std::max(version, staged_->id().number);
    }
    ManifestPtr manifest;
    {
      const StoreTurn turn(*this, lock);
      // A replaced stream may have reached the very number that a subscriber holds.
      for (Subscriber* each : {&mirrored_, &unmirrored_}) each->impl().check_stream_next_time();
      // The stream may have been rolled back to before the mirror's version.
      auto found = unmirrored_.impl().preview({version}, kTryTime, false, cancel);
      if (!found && version != request.version) {
        found = unmirrored_.impl().preview({request.version}, kTryTime, false, cancel);
      }
      if (!found) return nullptr;
      manifest = found->manifest;
    }
    if (suits(rank, request) && staged_->id().manifest == manifest->hash) return give(rank);
    if (last_lease_end() > now()) {
      // Without the store's turn, which the peers of a lease's rank may need to get their own.
      while (last_lease_end() > now()) {
        cancel.check();
        changed_.wait_for(lock, Seconds(0.1));
      }
      continue;
    }

    const bool try_without = mirrored_tensors_.empty() && !mirror_was_asked_for_ &&
                             std::ranges::none_of(ranks_, &Rank::needs_mirror);
    // Growing the mirror costs an anchor, so it keeps the tensors of ranks that may restart.
    std::set<std::string> tensors = mirrored_tensors_;
    for (const Rank& each : ranks_) tensors.insert(each.tensors.begin(), each.tensors.end());
    staged_.reset();
    std::optional<Staged> next;
    {
      const StoreTurn turn(*this, lock);
      if (try_without) next = stage_without_mirror(*manifest, request, cancel);
      if (!next) next = stage_mirrored(manifest->version, std::move(tensors), cancel);
      if (!next) return nullptr;
      next->tensors_digest = tensors_digest(next->decoded().layout());
      next->pack(mirrored_.impl().options().reader.threads);
    }
    if (next->mirror != nullptr) mirrored_tensors_ = next->mirrored;
    next->warnings = std::exchange(warnings_, {});
    staged_ = std::make_shared<const Staged>(*std::move(next));
    return give(rank);
  }
}

std::optional<SharedVersion::Staged> SharedVersion::stage_mirrored(uint64_t version,
                                                                   std::set<std::string> tensors,
                                                                   const Cancel& cancel) {
  unmirrored_.impl().end_last_update();
  Subscriber::Impl& subscriber = mirrored_.impl();
  subscriber.keep_only(tensors);
  std::optional<Update> update = subscriber.stage({version}, kTryTime, nullptr, cancel);
  if (!update) return std::nullopt;
  update->commit();
  return Staged{*std::move(update), {}, subscriber.mirror(), std::move(tensors), {}, {}};
}

// Empty if a patch needs the old weights, or the stream has no CRCs for the ranks to check against.
std::optional<SharedVersion::Staged> SharedVersion::stage_without_mirror(
    const Manifest& version, const StageRequest& request, const Cancel& cancel) {
  if (version.full() ? !version.values_follow : version.codec == Codec::kContext)
    return std::nullopt;
  Subscriber::Impl& subscriber = unmirrored_.impl();
  std::optional<Holding> held = subscriber.engine()->holds();
  if (!held || !held->position || request.held != VersionId::of(*held->position)) {
    held.reset();
    const uint64_t known = request.held ? request.held->number : version.version;
    const auto found = subscriber.preview({known}, kTryTime, true, cancel);
    if (found && !found->crcs) return std::nullopt;
    if (found && request.held == VersionId{known, found->manifest->hash}) {
      held = Holding{Position::of(*found->manifest), found->layout, nullptr};
    }
  }
  subscriber.assume_held(std::move(held));
  try {
    std::optional<Update> update = subscriber.stage({version.version}, kTryTime, nullptr, cancel);
    if (!update || !update->impl().listed_crcs) return std::nullopt;
    update->commit();
    return Staged{*std::move(update), {}, nullptr, {}, {}, {}};
  } catch (const Error& error) {
    if (error.code() != Code::kUnsupported) throw;
    return std::nullopt;
  }
}

const SharedVersion::Staged* SharedVersion::hold(Rank& rank) {
  const Lock lock(mutex_);
  return rank.given.expired() ? nullptr : give(rank);
}

void SharedVersion::let_expire(Rank& rank) {
  const Lock lock(mutex_);
  rank.lease_end = now() + lease_time_;
}

bool SharedVersion::release(Rank& rank) {
  const Lock lock(mutex_);
  rank.lease_end = {};
  // Without a mirror, ranks read a whole version through its replay.
  if (staged_ && !staged_->changes && last_lease_end() <= now()) staged_->close_groups();
  changed_.notify_all();
  return !rank.given.expired();
}

bool SharedVersion::is_worth_keeping() {
  const Lock lock(mutex_);
  return !mirrored_tensors_.empty() && !mirror_lasts_;
}

}  // namespace pulse::host
