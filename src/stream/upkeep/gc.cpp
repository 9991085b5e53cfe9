#include <algorithm>
#include <functional>
#include <span>

#include "base/parallel.h"
#include "stream/upkeep/anchor_check.h"
#include "stream/upkeep/retention.h"
#include "stream/watcher.h"

namespace pulse {
namespace {

Retention policy_of(const Manifest& head, const GcOptions& options) {
  if (options.keep_versions == 0 || (options.keep_versions && options.keep_all_versions)) {
    fail(Code::kInvalidArgument, "keep all versions, or a number of them that is at least 1");
  }
  Retention policy = head.retention;
  if (options.keep_versions || options.keep_all_versions) policy.versions = options.keep_versions;
  policy.anchors = options.keep_anchors.value_or(policy.anchors);
  return policy;
}

// Lists the stream once, and plans what to delete from that listing.
class Collection {
 public:
  Collection(const Stream& stream, const GcOptions& options, const RunOptions& run)
      : history_(stream, {}, run.cancel), options_(options), run_(run), head_(history_.head()) {
    report_.newest_version = head_->version;
    report_.retention = policy_of(*head_, options);
    // In this order: an announcement that is missed here is made by a collector that sees these
    // pins.
    pins_ = read_pins(history_, head_->stream);
    announced_ = Announced::read(history_);
    inventory_ = Inventory::take(history_, head_->version);
    choose_kept();
    choose_patches();
    choose_anchors();
    choose_crc_lists();
  }

  [[nodiscard]] const GcReport& report() const { return report_; }

  // Returns false if a pin has come since the plan was made. Nothing is deleted after that.
  bool carry_out() {
    Store& store = history_.store();
    History fresh(history_.stream(), {}, run_.cancel);
    confirm_position(fresh, Position::of(*head_));
    const std::string own = fmt::format("{}{}.json", keys::kAnnouncements, random_hex(8));
    const bool announces = !report_.patches.empty() || !report_.anchors.empty();
    // Records go first, so that none is left naming an anchor that is partly gone.
    std::vector<std::string> doomed = records_;
    doomed.insert(doomed.end(), objects_.begin(), objects_.end());
    const Bytes announcement = Announcement{report_.patches, report_.anchors}.encode();
    const auto announce = [&] { static_cast<void>(store.create(own, announcement, run_.cancel)); };
    // A full disk has no room for the announcement, so make room first, one object at a time.
    size_t gone = 0;
    for (; announces && !writes(announce) && gone < doomed.size(); ++gone) {
      if (!remove_unannounced(doomed[gone])) return false;
    }
    if (announces && has_new_pin()) {
      store.remove(own, run_.cancel);
      return false;
    }
    writes([&] { raise_floor(); });
    remove_all(std::span(records_).subspan(std::min(gone, records_.size())));
    remove_all(std::span(objects_).subspan(gone - std::min(gone, records_.size())));
    if (!writes([&] { raise_floor(); })) {
      run_.observer.warn(fmt::format(
          "{}; run gc again once there is room, or `verify` will take deleted versions for lost",
          write_failure_));
    }
    if (announces) store.remove(own, run_.cancel);
    remove_spent_announcements();
    return true;
  }

 private:
  // False if a folder store's disk refused the write, as a full one does.
  bool writes(const std::function<void()>& write) {
    try {
      write();
      return true;
    } catch (const Error& error) {
      if (error.code() != Code::kIo) throw;
      write_failure_ = error.what();
      return false;
    }
  }

  bool has_new_pin() {
    return std::ranges::any_of(read_pins(history_, head_->stream), [&](const auto& named) {
      return !pins_.contains(named.first) || pins_.at(named.first).version != named.second.version;
    });
  }

  // With no announcement to warn it, a new pin may count on the object. It is then put back, into
  // the room that it left, and this returns false.
  bool remove_unannounced(const std::string& key) {
    Store& store = history_.store();
    const std::optional<Bytes> body =
        store.get(key, {store.size(key, run_.cancel).value_or(0), true}, run_.cancel);
    if (has_new_pin()) return false;
    store.remove(key, run_.cancel);
    if (!has_new_pin()) return true;
    if (body) static_cast<void>(store.create(key, *body, Cancel()));
    return false;
  }

  void choose_kept() {
    const KeptVersions::Reliable reliable = [this](const VersionPayload& payload) {
      return is_reliable(payload);
    };
    const uint64_t head = head_->version;
    const uint64_t count = std::min(report_.retention.versions.value_or(UINT64_MAX), head + 1);
    floor_ = kept_.add(history_, std::min(head + 1 - count, options_.keep_from.value_or(head)),
                       head, reliable);
    for (const auto& [name, pin] : pins_) {
      if (pin.version < floor_) kept_.add(history_, pin.version, pin.version, reliable);
    }
    uint64_t anchors = 0;
    const std::vector<uint64_t> newest_first(inventory_.records.rbegin(),
                                             inventory_.records.rend());
    for (const uint64_t version : newest_first) {
      if (anchors == report_.retention.anchors || floor_ == 0) break;
      if (!recorded_copy(version) || announced_.anchors.contains(version)) continue;
      if (history_.manifest(version)->full() && announced_.patches.contains(version)) continue;
      ++anchors;
      if (version < floor_) kept_.add(history_, version, version, reliable);
    }
  }

  // The full copy that a listed record names, if it is all there.
  std::optional<Payload> recorded_copy(uint64_t version) {
    try {
      std::optional<Payload> data = history_.anchor(*history_.manifest(version));
      return data && inventory_.has_whole(*data, version) ? data : std::nullopt;
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      return std::nullopt;
    }
  }

  bool is_reliable(const VersionPayload& payload) {
    if (announced_.covers(payload) ||
        (payload.is_anchor && !inventory_.records.contains(payload.version)))
      return false;
    const auto [verdict, is_new] = verdicts_.try_emplace(payload.version);
    if (!is_new) return verdict->second;
    // Once the patch that leads to an anchor is gone, the anchor has been verified.
    const bool replaces_route = payload.is_anchor && inventory_.patches.contains(payload.version);
    verdict->second = inventory_.has_whole(payload.data, payload.version) &&
                      (!replaces_route || options_.dry_run || decodes(payload));
    if (!verdict->second &&
        (replaces_route || (!payload.is_anchor && payload.version == head_->last_full))) {
      report_.damaged_anchors.push_back(payload.version);
    }
    return verdict->second;
  }

  void check_anchor(const VersionPayload& payload) {
    if (payload.data.on_base) {
      // Decoding would need the base model, which a collector should not have to download.
      return check_objects(history_.stream().access(), payload.data, payload.base, payload.target,
                           run_.cancel);
    }
    try {
      const Download download(history_.stream(), {payload}, nullptr, nullptr,
                              {spool_folder({}), {}, false, run_.observer}, run_.cancel);
      download.check_decodes_to(payload.target.weights, run_);
    } catch (const Error& error) {
      if (error.code() != Code::kIo) throw;
      // The spool has no room. This is slower, since it fetches one object at a time.
      check_anchor_in_memory(history_.stream().access(), payload, run_);
    }
  }

  bool decodes(const VersionPayload& payload) {
    try {
      check_anchor(payload);
      return true;
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      run_.observer.warn(
          fmt::format("the anchor of version {} is damaged, so the route to it is kept: {}",
                      payload.version, error.what()));
      return false;
    }
  }

  void drop(const Inventory::Folder& folder) {
    objects_.insert(objects_.end(), folder.keys.begin(), folder.keys.end());
    report_.objects += folder.keys.size();
    report_.bytes += folder.bytes;
  }

  void choose_patches() {
    for (const auto& [version, folders] : inventory_.patches) {
      if (!kept_.keeps_patch(version)) {
        report_.patches.push_back(version);
        for (const Inventory::Folder& folder : folders) drop(folder);
      } else if (folders.size() > 1) {
        drop_losers(version, folders);
      }
    }
  }

  // A list outlives its version's patch if an anchor stands in for that.
  void choose_crc_lists() {
    for (const auto& [version, lists] : inventory_.crc_lists) {
      const auto folders = inventory_.patches.find(version);
      if (!kept_.keeps_version(version)) {
        for (const Inventory::Folder& list : lists) drop(list);
      } else if (lists.size() > 1 ||
                 (folders != inventory_.patches.end() && folders->second.size() > 1)) {
        drop_losers(version, lists);
      }
    }
  }

  void drop_losers(uint64_t version, const std::vector<Inventory::Folder>& folders) {
    try {
      const std::string winner = history_.manifest(version)->data.folder;
      for (const Inventory::Folder& folder : folders) {
        if (folder.name != winner) drop(folder);
      }
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
    }
  }

  // An anchor whose upload was given up has data and no record. This writes a tombstone in the
  // record's place, so that a late uploader cannot add one. Returns whether a tombstone is there.
  bool ensure_tombstone(uint64_t version) {
    try {
      const ManifestPtr manifest = history_.manifest(version);
      if (!inventory_.records.contains(version)) {
        // The newest may still be uploading, however long that takes.
        if (inventory_.records.upper_bound(version) == inventory_.records.end()) return false;
        const Bytes tombstone =
            VersionRecord::about(*manifest, VersionRecord::Kind::kAnchor).encode({});
        bool created = false;
        const auto write_tombstone = [&] {
          created = history_.store().create(keys::anchor(version), tombstone, run_.cancel);
        };
        if (options_.dry_run || (writes(write_tombstone) && created)) return true;
      }
      return history_.has_tombstone(version);
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      return false;
    }
  }

  void choose_anchors() {
    std::set<uint64_t> versions = inventory_.records;
    for (const auto& entry : inventory_.anchors) versions.insert(entry.first);
    for (const uint64_t version : versions) {
      const bool recorded = inventory_.records.contains(version);
      const auto folders = inventory_.anchors.find(version);
      const bool has_data = folders != inventory_.anchors.end();
      // A record can land after its full version has been collected.
      const bool dangles = version < floor_ && !has_data && !inventory_.patches.contains(version);
      const bool kept = kept_.keeps_version(version) && !dangles;
      if (kept && !has_data) continue;
      const bool has_tombstone = ensure_tombstone(version);
      if (!has_tombstone && (kept || !recorded)) continue;
      if (!has_tombstone) {
        records_.push_back(keys::anchor(version));
        report_.anchors.push_back(version);
      }
      if (!has_data) continue;
      for (const Inventory::Folder& folder : folders->second) drop(folder);
    }
  }

  void raise_floor() {
    if (floor_ > read_number(history_.store(), keys::kFloor, run_.cancel).value_or(0)) {
      history_.store().put(keys::kFloor, number_bytes(floor_), false, run_.cancel);
    }
  }

  void remove_all(std::span<const std::string> objects) {
    const StreamAccess& access = history_.stream().access();
    parallel_for(objects.size(), access.workers(access.transfers),
                 [&](unsigned, size_t item) { access.store->remove(objects[item], run_.cancel); });
  }

  // Another collector's announcement can go once all that it names has.
  void remove_spent_announcements() {
    for (const auto& [key, announcement] : announced_.by_key) {
      const auto patch_stays = [&](uint64_t version) {
        return version > head_->version ||
               (inventory_.patches.contains(version) && kept_.keeps_patch(version));
      };
      const auto anchor_stays = [&](uint64_t version) {
        return version > head_->version ||
               (inventory_.anchors.contains(version) && inventory_.records.contains(version) &&
                kept_.keeps_version(version));
      };
      if (std::none_of(announcement.patches.begin(), announcement.patches.end(), patch_stays) &&
          std::none_of(announcement.anchors.begin(), announcement.anchors.end(), anchor_stays)) {
        history_.store().remove(key, run_.cancel);
      }
    }
  }

  History history_;
  const GcOptions& options_;
  const RunOptions& run_;
  ManifestPtr head_;
  std::map<std::string, VersionRecord> pins_;
  Announced announced_;
  Inventory inventory_;
  std::map<uint64_t, bool> verdicts_;
  KeptVersions kept_;
  uint64_t floor_ = 0;
  std::vector<std::string> records_;
  std::vector<std::string> objects_;
  std::string write_failure_;
  GcReport report_;
};

}  // namespace

GcReport collect_garbage(const Stream& stream, const GcOptions& options, const RunOptions& run) {
  constexpr unsigned kMostPlans = 8;
  require_writable(*stream.access().store, "collect garbage in");
  for (unsigned plans = 0; plans < kMostPlans; ++plans) {
    Collection collection(stream, options, run);
    if (options.dry_run || collection.carry_out()) return collection.report();
  }
  fail(Code::kUnavailable, "pins kept being added, so the collection stopped; try again");
}

}  // namespace pulse
