#include "publish/ledger.h"

#include "publish/scrub.h"
#include "stream/watcher.h"

namespace pulse {
namespace {

constexpr std::string_view kStateKind = "publisher";
constexpr size_t kWriterIdBytes = 8;

// For a stream that has lost both its first manifest and its hint.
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

int64_t now_ms() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

}  // namespace

Ledger::Ledger(Stream stream, const PublisherOptions& options, fs::path state)
    : stream_(std::move(stream)), options_(options), state_(std::move(state)) {
  try {
    if (const auto saved = state_.empty() ? std::nullopt : read_file(state_, kMaxRecordBytes)) {
      Metadata notes = decode_notes(kStateKind, *saved);
      writer_ = notes["writer"];
      own_ = Position::from_notes(notes);
      view_.anchor_needed_from = std::strtoull(notes["anchor_needed_from"].c_str(), nullptr, 10);
      own_is_from_here_ = notes["location"] == to_hex(sha256(view_of(stream_.describe())));
    }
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

void Ledger::save_state() const {
  if (state_.empty()) return;
  const std::lock_guard lock(mutex_);
  Metadata notes = own_ ? own_->to_notes() : Metadata();
  notes["writer"] = writer_;
  notes["anchor_needed_from"] = std::to_string(view_.anchor_needed_from);
  notes["location"] = to_hex(sha256(view_of(stream_.describe())));
  replace_file(state_, encode_notes(kStateKind, notes), Durability::kSurvivesProcess);
}

Ledger::View Ledger::view() const {
  const std::lock_guard lock(mutex_);
  return view_;
}

void Ledger::fail_overtaken(const Error& cause) {
  const std::lock_guard lock(mutex_);
  view_.must_open = true;
  if (options_.takeover) throw cause;
  stopped_ =
      Error(cause.code(), fmt::format("{}; stop the other writer, or publish with takeover to "
                                      "build on what is there",
                                      cause.what()));
  throw Error(*stopped_);
}

void Ledger::check_store(const Cancel& cancel) {
  if (!store_is_checked_ && !options_.single_writer &&
      !honours_create_only(*stream_.access().store, cancel)) {
    fail(Code::kUnsupported,
         "the store at {} ignores conditional writes (If-None-Match), so two writers could commit "
         "one version; use another store, or vouch that there is a single writer",
         stream_.describe());
  }
  store_is_checked_ = true;
}

void Ledger::forget_own_commit() {
  const std::lock_guard lock(mutex_);
  own_.reset();
}

void Ledger::check_own_commit(History& history, std::optional<uint64_t>& newest) {
  if (!own_) return;
  if (!newest && !has_committed_) {
    if (own_is_from_here_)
      options_.observer.note("the stream that this writer knew is gone; starting a new one");
    return forget_own_commit();
  }
  try {
    if (!newest)
      fail(Code::kStreamReplaced, "the stream at {} has been deleted", stream_.describe());
    confirm_position(history, *own_);
    newest = history.newest(std::max(*newest, own_->version), false);
  } catch (const Error& error) {
    if (error.code() != Code::kStreamReplaced) throw;
    if (own_is_from_here_ && !options_.takeover) fail_overtaken(error);
    forget_own_commit();
  }
}

void Ledger::take_head(History& history, uint64_t newest, View& found) const {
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
    if (History(stream_, {}, history.cancel()).stored_hash(newest) != head.hash) {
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
      found.anchor = {started->version, data->bytes, started->patch_bytes};
    }
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
  }
}

void Ledger::open(const Cancel& cancel) {
  if (stopped_) throw Error(*stopped_);
  check_store(cancel);
  History history(stream_, {}, cancel);
  std::optional<uint64_t> newest = history.newest();
  if (!newest) newest = newest_listed(history.store(), cancel);
  check_own_commit(history, newest);

  View found;
  found.must_open = false;
  if (newest) take_head(history, *newest, found);
  if (own_ && newest > own_->version && found.head->writer != writer_ && !options_.takeover) {
    fail_overtaken(
        Error(Code::kFenced,
              fmt::format("another writer has published version {} since this one's version {}",
                          *newest, own_->version)));
  }
  if (newest && found.head_is_readable) {
    const Manifest& head = *found.head;
    const auto need_anchor = [&](uint64_t from, const std::optional<std::string>& damage) {
      if (!damage) return;
      options_.observer.warn(*damage + "; an anchor will replace it");
      found.anchor_needed_from = std::max(found.anchor_needed_from, from);
    };
    need_anchor(found.anchor.version + 1, scrub_full_copy(history, found.anchor.version));
    if (head.version > found.anchor.version)
      need_anchor(head.version, scrub_patch(stream_, head, cancel));
    // Readers that trust only the new key can use nothing that the old one signed.
    if (head.signer != (options_.key ? std::optional(options_.key->public_key()) : std::nullopt)) {
      found.anchor_needed_from = head.version + 1;
    }
  }
  const std::lock_guard lock(mutex_);
  if (own_) found.anchor_needed_from = std::max(found.anchor_needed_from, view_.anchor_needed_from);
  view_ = std::move(found);
}

bool Ledger::is_overtaken(const Cancel& cancel) const {
  const std::optional<Manifest> head = view().head;
  History history(stream_, {}, cancel);
  return history.exists(head ? head->version + 1 : 0) ||
         (head && history.stored_hash(head->version) != head->hash);
}

void Ledger::check_head_is_there(const Manifest& head, const Cancel& cancel) {
  History history(stream_, {}, cancel);
  try {
    if (confirm_position(history, Position::of(head))) return;
  } catch (const Error& error) {
    if (error.code() == Code::kStreamReplaced) fail_overtaken(error);
    if (error.code() != Code::kNotFound) throw;
    fail_overtaken(Error(Code::kStreamReplaced,
                         fmt::format("the stream at {} has been deleted", stream_.describe())));
  }
  report_damage(head.version + 1,
                fmt::format("the manifest of version {} is damaged", head.version));
}

Bytes Ledger::commit(Manifest draft, const Cancel& cancel) {
  settle(cancel);
  const View now = view();
  if (now.must_open || draft.version != (now.head ? now.head->version + 1 : 0) ||
      (draft.base && draft.base != now.head->target)) {
    fail(Code::kUnavailable, "version {} was dropped, since the one before it was not committed",
         draft.version);
  }
  if (now.head) {
    if (now.head_is_readable) check_head_is_there(*now.head, cancel);
    draft.previous = now.head->hash;
    draft.patch_bytes = now.head->patch_bytes + (draft.full() ? 0 : draft.data.bytes);
  }
  draft.anchor =
      draft.full() ? AnchorMark{draft.version, draft.data.bytes, draft.patch_bytes} : now.anchor;
  draft.time_ms = now_ms();
  Bytes sealed = draft.encode(options_.key);
  Manifest::decode(sealed);  // What readers would refuse is never committed.
  unsettled_ = sealed;
  with_context(fmt::format("version {}", draft.version), [&] { settle(cancel); });
  return sealed;
}

std::optional<Manifest> Ledger::winner_of(uint64_t version, const Cancel& cancel) const {
  try {
    return *History(stream_, {}, cancel).manifest(version);
  } catch (const Error& error) {
    if (error.code() == Code::kNotFound) {
      fail(Code::kUnavailable, "the store says that the version exists, and then does not show it");
    }
    if (!is_unusable(error)) throw;
    return std::nullopt;
  }
}

void Ledger::settle(const Cancel& cancel) {
  if (stopped_) throw Error(*stopped_);
  if (unsettled_.empty()) return;
  const Manifest ours = Manifest::decode(unsettled_);
  const auto set_unsettled = [&](bool unsettled) {
    const std::lock_guard lock(mutex_);
    view_.unsettled = unsettled;
    if (!unsettled) unsettled_.clear();
  };
  set_unsettled(true);
  const bool created =
      stream_.access().store->create(keys::manifest(ours.version), unsettled_, cancel);
  const std::optional<Manifest> winner = created ? ours : winner_of(ours.version, cancel);
  set_unsettled(false);
  if (winner && winner->hash == ours.hash) return accept(ours, cancel);
  if (winner && winner->writer != writer_) {
    fail_overtaken(Error(Code::kFenced, fmt::format("another writer, {}, has published version {}",
                                                    winner->writer, ours.version)));
  }
  const std::lock_guard lock(mutex_);
  view_.must_open = true;
  fail(Code::kUnavailable, "{} has taken this version's number",
       winner ? "a late commit of this writer's last run" : "a manifest that cannot be read");
}

void Ledger::try_to(std::string_view action, const std::function<void()>& step) const {
  try {
    step();
  } catch (const Error& error) {
    if (error.code() == Code::kCancelled) return;
    options_.observer.warn(fmt::format("could not {}: {}", action, error.what()));
  }
}

void Ledger::accept(const Manifest& manifest, const Cancel& cancel) {
  {
    const std::lock_guard lock(mutex_);
    view_.head = manifest;
    view_.head_is_readable = true;
    if (manifest.full()) view_.anchor = manifest.anchor;
    own_ = Position::of(manifest);
  }
  own_is_from_here_ = has_committed_ = true;
  // The version is committed, so nothing here may fail it.
  try_to("save the writer's state", [&] { save_state(); });
  try_to("update the hint", [&] {
    stream_.access().store->put(keys::kLatest, number_bytes(manifest.version), true, cancel);
  });
  if (manifest.full()) {
    try_to("list a full version as an anchor",
           [&] { record_anchor(manifest, manifest.data, cancel); });
  }
}

void Ledger::record_anchor(const Manifest& manifest, const Payload& data, const Cancel& cancel) {
  VersionRecord record = VersionRecord::about(manifest, VersionRecord::Kind::kAnchor);
  record.data = data;
  if (!stream_.access().store->create(keys::anchor(manifest.version), record.encode(options_.key),
                                      cancel)) {
    const std::optional<Payload> winner = History(stream_, {}, cancel).anchor(manifest);
    // Otherwise garbage collection has buried it, which it does only once there is a newer one.
    if (!winner || winner->folder != data.folder) return;
  }
  const std::lock_guard lock(mutex_);
  if (view_.head && view_.head->stream == manifest.stream &&
      manifest.version <= view_.head->version && manifest.version > view_.anchor.version) {
    view_.anchor = {manifest.version, data.bytes, manifest.patch_bytes};
  }
}

void Ledger::report_damage(uint64_t anchor_needed_from, const std::string& cause) {
  {
    const std::lock_guard lock(mutex_);
    if (anchor_needed_from <= std::max(view_.anchor_needed_from, view_.anchor.version)) return;
    view_.anchor_needed_from = anchor_needed_from;
  }
  options_.observer.warn(cause + "; an anchor will replace it");
  try_to("save the writer's state", [&] { save_state(); });
}

}  // namespace pulse
