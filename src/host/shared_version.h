#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "host/messages.h"
#include "host/packed_changes.h"
#include "receive/subscriber.h"

namespace pulse::host {

// The one version that a host has staged, and who is using it. Ranks call it from a thread each.
//
// A rank that was given the version has a lease, and no other version is staged until every lease
// has ended. One ends when its rank releases it or disconnects, or after `lease_time` unless the
// rank is reading, since a follower may die between staging and loading.
class SharedVersion {
 public:
  struct Staged {
    Update update;
    Hash tensors_digest{};
    const Mirror* mirror = nullptr;
    std::set<std::string> mirrored;  // The tensors that were asked of the mirror.
    std::vector<std::string> warnings;
    std::optional<PackedChanges> changes;  // In place of the update's. Empty if it is all whole.

    [[nodiscard]] const Decoded& decoded() const { return update.impl().decoded(); }
    [[nodiscard]] VersionId id() const { return VersionId::of(update.impl().position); }
    // Replaces the update's lists of changes with `changes`.
    void pack(unsigned threads);
    // Frees what reading the update has cached.
    void close_groups() const;
    // Whether its lists of changes start from `held`.
    [[nodiscard]] bool builds_on(const std::optional<VersionId>& held) const;
  };

  // Only this class touches the fields.
  struct Rank {
    std::vector<std::string> tensors;
    bool needs_mirror = false;
    std::weak_ptr<const Staged> given;
    SteadyTime lease_end;
  };

  SharedVersion(const Stream& stream, SubscriberOptions options, Seconds lease_time);

  Rank& join();
  void leave(Rank& rank);
  void want(Rank& rank, std::vector<std::string> tensors);

  // These two are empty if there is no such version, and throw kUnavailable during an outage.
  // Either takes a few seconds, after which the rank can ask again.
  std::optional<Description> describe(uint64_t version, const Cancel& cancel);
  // The result is valid until `release` or `let_expire`.
  const Staged* stage(Rank& rank, const StageRequest& request, const Cancel& cancel);

  // What `stage` last gave the rank, valid as long. Null if another version has taken its place.
  const Staged* hold(Rank& rank);
  void let_expire(Rank& rank);
  // Returns whether the version was still there.
  bool release(Rank& rank);

  // Whether a rank that comes later would be spared a download.
  [[nodiscard]] bool is_worth_keeping();

 private:
  class StoreTurn;
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool suits(const Rank& rank, const StageRequest& request) const;
  [[nodiscard]] SteadyTime last_lease_end() const;
  const Staged* give(Rank& rank);
  std::optional<Staged> stage_mirrored(uint64_t version, std::set<std::string> tensors,
                                       const Cancel& cancel);
  std::optional<Staged> stage_without_mirror(const Manifest& version, const StageRequest& request,
                                             const Cancel& cancel);

  const Seconds lease_time_;
  const bool mirror_was_asked_for_;
  const bool mirror_lasts_;

  // Only the thread that has a StoreTurn uses these.
  Subscriber mirrored_;
  Subscriber unmirrored_;
  std::optional<std::pair<Hash, Description>> described_;  // With its manifest's hash.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Rank> ranks_;
  std::shared_ptr<const Staged> staged_;
  std::set<std::string> mirrored_tensors_;  // Empty until there is a mirror.
  std::vector<std::string> warnings_;
  bool store_in_use_ = false;
};

}  // namespace pulse::host
