#include "publish/upkeep.h"

#include "stream/base_model.h"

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

std::optional<std::string> find_patch_damage(const Stream& stream, const Manifest& manifest,
                                             const Cancel& cancel) {
  constexpr uint64_t kMostToReadBack = 128 * kMiB;
  const StreamAccess& access = stream.access();
  return damage_found_by([&] {
    if (manifest.data.bytes > kMostToReadBack)
      return check_listing(*access.store, manifest.data, cancel);
    check_patch_objects(access, manifest, cancel);
  });
}

std::optional<std::string> find_full_copy_damage(History& history, uint64_t version) {
  return damage_found_by([&] {
    const ManifestPtr manifest = history.manifest(version);
    const std::optional<Payload> data =
        manifest->full() ? manifest->data : history.anchor(*manifest);
    if (!data) fail(Code::kNotFound, "the anchor record of version {} is missing", version);
    check_listing(history.store(), *data, history.cancel());
    if (data->on_base)
      fetch_base_table(history.stream().access(), *manifest->base_model, history.cancel());
  });
}

void Upkeep::after_commit(const std::optional<Manifest>& before, const Manifest& committed) {
  constexpr uint64_t kMostCommitsBetween = 16;
  const uint64_t anchor = committed.anchor.version;
  // CommitLog::open has already checked what came before this process's first commit.
  if (damage_check_.done() && before && has_committed_ && !committed.full()) {
    damage_check_ = pool_.submit([this, anchor, patch = *before] {
      if (patch.version > anchor) {
        if (const auto damage = find_patch_damage(context_.direct, patch, context_.stop))
          log_.report_damage(patch.version, *damage);
      }
      if (patch.version != anchor && patch.version % kMostCommitsBetween != 0) return;
      History history(context_.direct, {}, context_.stop);
      if (const auto damage = find_full_copy_damage(history, anchor))
        log_.report_damage(anchor + 1, *damage);
    });
  }
  has_committed_ = true;
  const uint64_t period =
      std::min(kMostCommitsBetween, committed.retention.versions.value_or(UINT64_MAX));
  if (context_.options.collect_garbage && ++changes_since_collection_ >= period &&
      collection_.done()) {
    start_collection();
  }
}

void Upkeep::start_collection() {
  changes_since_collection_ = 0;
  collection_ = pool_.submit([this] {
    try {
      const GcReport report = collect_garbage(context_.direct, {}, {1, context_.stop});
      for (const uint64_t version : report.damaged_anchors) {
        log_.report_damage(version + 1,
                           fmt::format("the anchor of version {} is damaged", version));
      }
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) throw;
      context_.options.observer.warn(
          fmt::format("garbage collection failed, and will run again: {}", error.what()));
    }
  });
}

void Upkeep::finish(const Cancel& cancel) {
  static_cast<void>(damage_check_.outcome(cancel));
  static_cast<void>(collection_.outcome(cancel));
  if (context_.options.collect_garbage && changes_since_collection_ > 0) {
    start_collection();
    static_cast<void>(collection_.outcome(cancel));
  }
}

}  // namespace pulse
