#include "publish/commit_log.h"

#include "publish/upkeep.h"
#include "stream/replica_record.h"
#include "stream/watcher.h"

namespace pulse {
namespace {

constexpr std::string_view kStateKind = "publisher";
constexpr size_t kWriterIdBytes = 8;

// Finds the newest version by listing, for a stream that has lost both its first manifest and
// `latest`.
std::optional<uint64_t> newest_listed(Store& store, const Cancel& cancel) {
  constexpr std::string_view kVersions = "versions/";
  std::optional<uint64_t> newest;
  try {
    for (const StoredObject& object : store.list(std::string(kVersions), cancel)) {
      newest = std::max(newest, keys::version_in(object.key.substr(kVersions.size())));
    }
  } catch (const Error& error) {
    if (error.code() != Code::kDenied) throw;
  }
  return newest;
}

std::string location_hash(const Store& store) { return to_hex(sha256(view_of(store.describe()))); }

}  // namespace

CommitLog::CommitLog(const PublisherContext& context)
    : context_(context),
      store_(context.store),
      options_(context.options),
      state_(options_.state.empty() ? fs::path() : options_.state / "publisher.json"),
      lease_(context.access(), store_, options_.observer) {
  try {
    load_state();
  } catch (const Error& error) {
    if (error.code() != Code::kCorrupt)
      fail(error.code(), "{}: {}", quote(state_.string()), error.what());
    options_.observer.warn(fmt::format("{} is damaged, so this is now a new writer: {}",
                                       quote(state_.string()), error.what()));
  }
  if (!writer_.empty()) return;
  writer_ = random_hex(kWriterIdBytes);
  save_state();
}

void CommitLog::load_state() {
  const auto saved = state_.empty() ? std::nullopt : read_file(state_, kMaxRecordBytes);
  if (!saved) return;
  Metadata notes = decode_notes(kStateKind, *saved);
  writer_ = notes["writer"];
  view_.anchor_needed_from = std::strtoull(notes["anchor_needed_from"].c_str(), nullptr, 10);
  const std::optional<Position> position = Position::from_notes(notes);
  if (!position) return;
  own_ = {*position, notes.contains("running") ? Origin::kCrashedRun : Origin::kClosedRun};
  if (notes["location"] != location_hash(store_)) own_->origin = Origin::kOtherLocation;
}

void CommitLog::save_state(bool running) const {
  if (state_.empty()) return;
  const std::lock_guard one_writer(saving_);
  std::unique_lock lock(mutex_);
  Metadata notes = own_ ? own_->position.to_notes() : Metadata();
  notes["anchor_needed_from"] = std::to_string(view_.anchor_needed_from);
  if (running && own_ && own_->origin == Origin::kThisProcess) notes["running"] = "1";
  lock.unlock();
  notes["writer"] = writer_;
  notes["location"] = location_hash(store_);
  replace_file(state_, encode_notes(kStateKind, notes), Durability::kSurvivesPowerLoss);
}

void CommitLog::close(bool may_wait, bool crashed) {
  if (!crashed && own_ && own_->origin == Origin::kThisProcess)
    try_to("save the writer's state", [&] { save_state(false); });
  lease_.release(may_wait && !store_.has_given_up() ? Lease::kRenewalPeriod : Seconds(0.5));
}

CommitLog::View CommitLog::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

void CommitLog::fail_overtaken(const Error& cause) {
  if (options_.takeover) {
    const std::lock_guard lock(mutex_);
    view_.may_follow_winner = true;
    throw cause;
  }
  lease_.release(Lease::kRenewalPeriod);
  stopped_ =
      Error(cause.code(), fmt::format("{}; stop the other writer, or publish with takeover to "
                                      "build on what is there",
                                      cause.what()));
  throw Error(*stopped_);
}

void CommitLog::check_store(const Cancel& cancel) {
  if (!store_is_checked_ && !options_.single_writer && !honours_create_only(store_, cancel)) {
    fail(Code::kUnsupported,
         "the store at {} ignores conditional writes (If-None-Match), so two writers could commit "
         "one version; use another store, or vouch that there is a single writer",
         store_.describe());
  }
  store_is_checked_ = true;
}

void CommitLog::forget_own_commit() {
  const std::lock_guard lock(mutex_);
  own_.reset();
}

void CommitLog::check_own_commit(History& history, std::optional<uint64_t>& newest) {
  if (!own_) return;
  const bool same_location = own_->origin != Origin::kOtherLocation;
  if (!newest && own_->origin != Origin::kThisProcess) {
    if (same_location)
      options_.observer.note("the stream that this writer knew is gone; starting a new one");
    return forget_own_commit();
  }
  try {
    if (!newest)
      fail(Code::kStreamReplaced, "the stream at {} has been deleted", store_.describe());
    confirm_position(history, own_->position);
    newest = history.newest(std::max(*newest, own_->position.version), false);
  } catch (const Error& error) {
    if (error.code() != Code::kStreamReplaced) throw;
    if (same_location && !options_.takeover) fail_overtaken(error);
    forget_own_commit();
  }
}

void CommitLog::read_head(History& history, uint64_t newest, View& found) const {
  constexpr uint64_t kMostUnreadable = 16;
  for (uint64_t version = newest; !found.head; --version) {
    try {
      found.head = *history.manifest(version);
    } catch (const Error& error) {
      const bool is_damaged = error.code() == Code::kCorrupt || error.code() == Code::kUntrusted;
      if (!is_damaged) throw;
      if (version == 0 || newest - version == kMostUnreadable) {
        fail(error.code(), "{}; no recent manifest can be read, so start a new stream",
             error.what());
      }
      options_.observer.warn(fmt::format("{}; going on with a full version", error.what()));
    }
  }
  Manifest& head = *found.head;
  found.anchor = head.anchor;
  found.head_is_readable = head.version == newest;
  if (!found.head_is_readable) {
    head.version = newest;
    head.hash = history.stored_hash(newest).value_or(Hash{});
    // The next manifest will name this hash for ever, so it must not be that of a bad reply.
    if (History(context_.retrying, {}, history.cancel()).stored_hash(newest) != head.hash) {
      fail(Code::kUnavailable,
           "the store gives other bytes each time for the manifest of version {}", newest);
    }
    head.target = {};
    head.writer.clear();
    return;
  }
  if (head.anchor_started <= head.anchor.version) return;
  try {
    const ManifestPtr started = history.manifest(head.anchor_started);
    if (const std::optional<Payload> data = history.anchor(*started)) {
      found.anchor = {started->version, data->bytes, started->patch_bytes, data->on_base};
    }
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
  }
}

CommitLog::View CommitLog::find_head(const Cancel& cancel) {
  History history(context_.retrying, {}, cancel);
  std::optional<uint64_t> newest = history.newest();
  if (!newest) newest = newest_listed(store_, cancel);
  check_own_commit(history, newest);
  View found;
  if (newest) read_head(history, *newest, found);
  return found;
}

void CommitLog::check_may_follow(const Manifest& head, const Cancel& cancel) {
  if (head.signer && !options_.key) {
    fail(Code::kInvalidArgument,
         "the stream at {} is signed, and workers that trust its key would refuse a version that "
         "is not; publish with the key, or to a new stream",
         store_.describe());
  }
  // After a crash, this writer may follow whoever published meanwhile, since getting the lease has
  // shown that they have stopped.
  if (!own_ || own_->origin == Origin::kCrashedRun || options_.takeover) return;
  // A revert is meant to be built on, whoever made it.
  History history(context_.retrying, {}, cancel);
  const Manifest* last = &head;
  while (last->reverts_to && last->version > own_->position.version)
    last = history.manifest(last->version - 1).get();
  if (last->version > own_->position.version && last->writer != writer_) {
    fail_overtaken(
        Error(Code::kFenced,
              fmt::format("another writer has published version {} since this one's version {}",
                          last->version, own_->position.version)));
  }
}

void CommitLog::find_needed_anchor(View& found, const Cancel& cancel) const {
  const Manifest& head = *found.head;
  const auto replace = [&](uint64_t from, const std::optional<std::string>& damage) {
    if (!damage) return;
    options_.observer.warn(*damage + "; an anchor will replace it");
    found.anchor_needed_from = std::max(found.anchor_needed_from, from);
  };
  History history(context_.retrying, {}, cancel);
  replace(found.anchor.version + 1, find_full_copy_damage(history, found.anchor.version));
  if (head.version > found.anchor.version)
    replace(head.version, find_patch_damage(context_.retrying, head, cancel));
  if (!options_.key || head.signer == options_.key->public_key()) return;
  // Readers that trust only the new key can use nothing that the old one signed.
  found.anchor_needed_from = head.version + 1;
  if (head.signer) {
    options_.observer.warn(
        "the stream was signed with another key until now; workers must trust the new one");
  }
}

void CommitLog::open(const Cancel& cancel) {
  if (stopped_) throw Error(*stopped_);
  try {
    confirm_last_commit(cancel);
  } catch (const Error&) {
    if (!view().may_follow_winner) throw;
  }
  require_original(store_, options_.takeover, cancel);
  check_store(cancel);
  lease_.acquire(writer_, options_.takeover, cancel);
  View found;
  try {
    store_.retry(cancel, [&] { found = find_head(cancel); });
    if (found.head) check_may_follow(*found.head, cancel);
  } catch (const Error&) {
    lease_.release(Seconds(0.5));
    throw;
  }
  if (found.head && found.head_is_readable) find_needed_anchor(found, cancel);
  const std::lock_guard lock(mutex_);
  if (own_) found.anchor_needed_from = std::max(found.anchor_needed_from, view_.anchor_needed_from);
  view_ = std::move(found);
}

bool CommitLog::seems_overtaken(const Cancel& cancel) const {
  const std::optional<Manifest> head = view().head;
  try {
    History history(context_.direct, {}, cancel.child(Seconds(1)));
    return history.exists(head ? head->version + 1 : 0) ||
           (head && history.stored_hash(head->version) != head->hash);
  } catch (const Error&) {
    return false;
  }
}

void CommitLog::check_head_is_there(const Manifest& head, const Cancel& cancel) {
  History history(context_.retrying, {}, cancel);
  try {
    if (confirm_position(history, Position::of(head))) return;
  } catch (const Error& error) {
    if (error.code() == Code::kStreamReplaced) fail_overtaken(error);
    if (error.code() != Code::kNotFound) throw;
    fail_overtaken(Error(Code::kStreamReplaced,
                         fmt::format("the stream at {} has been deleted", store_.describe())));
  }
  report_damage(head.version + 1,
                fmt::format("the manifest of version {} is damaged", head.version));
}

Bytes CommitLog::commit(Manifest draft, const Cancel& cancel) {
  const View now = view();
  if (draft.version != (now.head ? now.head->version + 1 : 0) ||
      (draft.base && draft.base != now.head->target)) {
    fail(Code::kUnavailable, "version {} does not follow the last that was committed",
         draft.version);
  }
  if (now.head) {
    if (now.head_is_readable) check_head_is_there(*now.head, cancel);
    draft.previous = now.head->hash;
    draft.patch_bytes = now.head->patch_bytes + (draft.full() ? 0 : draft.data.bytes);
  }
  draft.anchor = draft.full() ? AnchorMark{draft.version, draft.data.bytes, draft.patch_bytes,
                                           draft.data.on_base}
                              : now.anchor;
  draft.time_ms = unix_now().time_since_epoch().count();
  Bytes encoded = draft.encode(options_.key);
  Manifest::decode(encoded);  // Throws if readers would refuse this manifest.
  unconfirmed_ = encoded;
  with_context(fmt::format("version {}", draft.version), [&] { confirm_last_commit(cancel); });
  return encoded;
}

std::optional<Manifest> CommitLog::winner_of(uint64_t version, const Cancel& cancel) const {
  try {
    return *History(context_.retrying, {}, cancel).manifest(version);
  } catch (const Error& error) {
    if (error.code() == Code::kNotFound) {
      fail(Code::kUnavailable, "the store says that the version exists, and then does not show it");
    }
    if (!is_unusable(error)) throw;
    return std::nullopt;
  }
}

void CommitLog::confirm_last_commit(const Cancel& cancel) {
  if (unconfirmed_.empty()) return;
  const Manifest ours = Manifest::decode(unconfirmed_);
  std::optional<Manifest> winner;
  store_.retry(cancel, [&] {
    const bool created = store_.create(keys::manifest(ours.version), unconfirmed_, cancel);
    winner = created ? ours : winner_of(ours.version, cancel);
  });
  unconfirmed_.clear();
  if (winner && winner->hash == ours.hash) return note_committed(ours, cancel);
  if (winner && winner->writer != writer_) {
    // The winner's lease may have run out only because it was cut off for a while. Giving the lease
    // up makes the next `open` check again whether the winner is running.
    lease_.abandon();
    const bool has_committed = own_ && own_->origin == Origin::kThisProcess;
    if (has_committed || winner->writer != lease_.expired_writer()) {
      fail_overtaken(
          Error(Code::kFenced, fmt::format("another writer, {}, has published version {}",
                                           winner->writer, ours.version)));
    }
  }
  const std::lock_guard lock(mutex_);
  view_.may_follow_winner = true;
  fail(Code::kUnavailable, "{} has taken this version's number",
       winner ? "a late commit of the last run" : "a manifest that cannot be read");
}

void CommitLog::try_to(std::string_view action, const std::function<void()>& step) const {
  try {
    step();
  } catch (const Error& error) {
    if (error.code() == Code::kCancelled) return;
    options_.observer.warn(fmt::format("could not {}: {}", action, error.what()));
  }
}

void CommitLog::note_committed(const Manifest& manifest, const Cancel& cancel) {
  {
    const std::lock_guard lock(mutex_);
    view_.head = manifest;
    view_.head_is_readable = true;
    if (manifest.full()) view_.anchor = manifest.anchor;
    own_ = {Position::of(manifest)};
  }
  lease_.note_commit();
  // The version is committed, so nothing here may fail it.
  try_to("save the writer's state", [&] { save_state(); });
  try_to("update the hint",
         [&] { store_.put(keys::kLatest, number_bytes(manifest.version), true, cancel); });
  if (manifest.full()) {
    try_to("list a full version as an anchor",
           [&] { record_anchor(manifest, manifest.data, cancel); });
  }
}

void CommitLog::record_anchor(const Manifest& manifest, const Payload& data, const Cancel& cancel) {
  VersionRecord record = VersionRecord::about(manifest, VersionRecord::Kind::kAnchor);
  record.data = data;
  if (!store_.create(keys::anchor(manifest.version), record.encode(options_.key), cancel)) {
    const std::optional<Payload> winner = History(context_.retrying, {}, cancel).anchor(manifest);
    // With no winner, garbage collection has written a tombstone, which it does only once there is
    // a newer anchor.
    if (!winner || winner->folder != data.folder) return;
  }
  const std::lock_guard lock(mutex_);
  if (view_.head && view_.head->stream == manifest.stream &&
      manifest.version <= view_.head->version && manifest.version > view_.anchor.version) {
    view_.anchor = {manifest.version, data.bytes, manifest.patch_bytes, data.on_base};
  }
}

bool CommitLog::need_anchor(uint64_t version) {
  const std::lock_guard lock(mutex_);
  if (version <= std::max(view_.anchor_needed_from, view_.anchor.version)) return false;
  view_.anchor_needed_from = version;
  return true;
}

void CommitLog::report_damage(uint64_t anchor_needed_from, const std::string& cause) {
  if (!need_anchor(anchor_needed_from)) return;
  options_.observer.warn(cause + "; an anchor will replace it");
  try_to("save the writer's state", [&] { save_state(); });
}

}  // namespace pulse
