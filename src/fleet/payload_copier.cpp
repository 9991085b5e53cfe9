#include "fleet/payload_copier.h"

#include "base/parallel.h"
#include "receive/catch_up.h"
#include "stream/base_model.h"
#include "stream/crc_list.h"

namespace pulse {
namespace {

// Whether `read` finds the replica's object sound, at the first try.
bool is_sound_in(const Stream& replica, const std::function<void(const StreamAccess&)>& read) {
  StreamAccess access = replica.access();
  access.retry_delays.clear();
  try {
    read(access);
    return true;
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    return false;
  }
}

// Only a damaged object is written over, since `put` would keep caches from holding it.
void create_or_replace(Store& store, const std::string& key, ByteView body, const Cancel& cancel) {
  if (!store.create(key, body, cancel)) store.put(key, body, false, cancel);
}

}  // namespace

void PayloadCopier::copy(History& source, std::span<Item> items) {
  const Cancel& cancel = source.cancel();
  std::mutex mutex;
  uint64_t done = 0;
  uint64_t total = 0;
  const auto unless_damaged = [&](Item& item, const std::function<void()>& work) {
    if (const std::lock_guard lock(mutex); item.damage) return;
    try {
      work();
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      const std::lock_guard lock(mutex);
      item.damage = error;
    }
  };
  const auto copy_part = [&](Item& item, const std::string& name, const Payload::Object& object) {
    const bool was_needed =
        copy_object(source, keys::object(item.payload.data.folder, name), object);
    std::unique_lock lock(mutex);
    item.was_needed = item.was_needed || was_needed;
    const Progress progress{"download", done += object.bytes, total};
    lock.unlock();
    replica_.options().observer.progress(progress);
  };

  std::vector<std::function<void()>> jobs;
  std::vector<std::shared_ptr<const PatchIndex>> indexes(items.size());
  for (size_t number = 0; number < items.size(); ++number) {
    total += items[number].payload.data.bytes;
    jobs.emplace_back([&, number] {
      unless_damaged(items[number], [&] {
        const VersionPayload& payload = items[number].payload;
        if (const ManifestPtr& manifest = items[number].manifest;
            payload.data.on_base && manifest && manifest->base_model)
          copy_object(source, keys::base_table(*manifest->base_model), manifest->base_model->table);
        for (size_t piece = 0; piece < payload.data.index.size(); ++piece)
          copy_part(items[number], keys::index_name(piece), payload.data.index[piece]);
        indexes[number] = fetch_index(replica_.stream().access(), payload.data, payload.base,
                                      payload.target, cancel);
      });
    });
  }
  run_all(std::exchange(jobs, {}));

  for (size_t number = 0; number < items.size(); ++number) {
    Item& item = items[number];
    if (item.damage) continue;
    if (const LayoutPtr layout =
            item.manifest ? layout_of(source, *item.manifest, *indexes[number]) : nullptr)
      jobs.emplace_back([&, layout] { copy_crc_list(source, *item.manifest, *layout); });
    for (const Part& part : indexes[number]->parts) {
      jobs.emplace_back([&] {
        unless_damaged(item, [&] { copy_part(item, part.name, {part.bytes(), part.hash}); });
      });
    }
  }
  run_all(jobs);
}

void PayloadCopier::run_all(const std::vector<std::function<void()>>& jobs) const {
  const StreamAccess& access = replica_.source().access();
  const unsigned transfers =
      priority_ == Priority::kFirst ? access.transfers : (access.transfers + 1) / 2;
  parallel_for(jobs.size(), access.workers(transfers), [&](unsigned, size_t job) { jobs[job](); });
}

// The wait has a limit, or the anchors of a stream that is always busy would never be copied.
void PayloadCopier::give_way(const Cancel& cancel) const {
  constexpr Seconds kLongest{2};
  constexpr Seconds kPoll{0.02};
  if (priority_ == Priority::kFirst) return;
  for (Seconds waited{}; replica_.is_catching_up && waited < kLongest; waited += kPoll)
    cancel.sleep(kPoll);
}

// Returns whether the replica lacked it.
bool PayloadCopier::copy_object(const History& source, const std::string& key,
                                const Payload::Object& expected) {
  const Cancel& cancel = source.cancel();
  const auto fetch = [&](const StreamAccess& from) {
    return fetch_object(from, key, expected, cancel);
  };
  if (is_sound_in(replica_.stream(), fetch)) return false;
  give_way(cancel);
  create_or_replace(replica_.store(), key, fetch(source.stream().access()), cancel);
  replica_.count([&](CopyReport& report) { report.bytes += expected.bytes; });
  return true;
}

// Readers can do without a list, so one that cannot be had does not hold its version back.
void PayloadCopier::copy_crc_list(const History& source, const Manifest& manifest,
                                  const Layout& layout) {
  const auto fetch = [&](const StreamAccess& from) {
    return fetch_crc_list(from, manifest, layout, source.cancel());
  };
  if (is_sound_in(replica_.stream(), fetch)) return;
  Bytes list;
  try {
    list = encode_crc_list(fetch(source.stream().access()));
  } catch (const Error& error) {
    if (!is_damage(error) && error.code() != Code::kDenied) throw;
    return replica_.options().observer.warn(fmt::format(
        "version {} is copied without its list of CRCs: {}", manifest.version, error.what()));
  }
  create_or_replace(replica_.store(), keys::crc_list(manifest.data.folder), list, source.cancel());
  replica_.count([&](CopyReport& report) { report.bytes += list.size(); });
}

// A layout with the version's tensors, against which its list of CRCs is checked. Null if it has no
// list, or if the source is too damaged to say.
LayoutPtr PayloadCopier::layout_of(History& source, const Manifest& manifest,
                                   const PatchIndex& index) {
  if (!manifest.has_crc_list) return nullptr;
  const bool is_at_hand = layout_ && (layout_state_.files == manifest.target.files ||
                                      (index.same_tensors && index.base == layout_state_));
  try {
    if (!is_at_hand)
      layout_ = index.base ? fetch_layout(source, manifest, {}) : layout_after(nullptr, index);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    return nullptr;
  }
  layout_state_ = manifest.target;
  return layout_;
}

bool PayloadCopier::copy_anchor(History& source, const ManifestPtr& manifest) {
  constexpr auto kKind = VersionRecord::Kind::kAnchor;
  const Cancel& cancel = source.cancel();
  const std::string key = keys::anchor(manifest->version);
  const std::optional<StoredRecord> own =
      StoredRecord::read_if_sound(replica_.stream(), key, kKind, cancel);
  const std::optional<StoredRecord> stored =
      own ? own : StoredRecord::read(source.stream(), key, kKind, cancel);
  if (!stored) return false;
  const VersionRecord& record = stored->record;
  if (!record.is_about(*manifest)) fail(Code::kCorrupt, "{} belongs to another history", key);
  if (record.data) check_signer(record.signer, replica_.options().trust.keys, key);

  if (record.data &&
      (replica_.options().repair || !is_listed_whole(replica_.store(), *record.data, cancel))) {
    Item item{manifest, VersionPayload::of_anchor(*manifest, *record.data)};
    copy(source, {&item, 1});
    if (item.damage) throw Error(*item.damage);
    if (own && item.was_needed) replica_.count([](CopyReport& report) { ++report.repaired; });
  }
  if (own) return true;
  // A tombstone that a collector has written meanwhile must stay.
  if (!replica_.store().create(key, stored->bytes, cancel) &&
      !StoredRecord::read_if_sound(replica_.stream(), key, kKind, cancel)) {
    replica_.store().put(key, stored->bytes, false, cancel);
  }
  if (record.data && !manifest->full())
    replica_.count([](CopyReport& report) { ++report.anchors; });
  return true;
}

void PayloadCopier::copy_base(History& source, const BaseModel& model) {
  try {
    // The table is stored with the first full copy that builds on it.
    if (!source.store().size(keys::base_table(model), source.cancel())) return;
    copy_object(source, keys::base_table(model), model.table);
    copy_base_copy(source, model);
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    replica_.note_problem(fmt::format("the base model cannot be copied: {}", error.what()));
  }
}

void PayloadCopier::copy_base_copy(History& source, const BaseModel& model) {
  const Cancel& cancel = source.cancel();
  const std::optional<VersionPayload> theirs =
      find_base_copy(source.stream().access(), model, cancel);
  if (!theirs || base_folder_ == theirs->data.folder) return;
  if (replica_.options().repair || !is_listed_whole(replica_.store(), theirs->data, cancel)) {
    Item item{nullptr, *theirs};
    copy(source, {&item, 1});
    if (item.damage) throw Error(*item.damage);
    if (item.was_needed) replica_.count([](CopyReport& report) { ++report.anchors; });
  }
  replica_.store().put(keys::base_copy(model), BaseCopy{theirs->target, theirs->data}.encode(),
                       false, cancel);
  remove_other_base_copies(replica_.stream().access(), model, cancel);
  base_folder_ = theirs->data.folder;
}

}  // namespace pulse
