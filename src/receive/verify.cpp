#include "checkpoint/checkpoint.h"
#include "folder/record.h"
#include "holder/mirror_holder.h"
#include "patch/checkpoint_notes.h"
#include "receive/base_search.h"
#include "receive/seed.h"
#include "stream/crc_list.h"
#include "stream/upkeep/claims.h"
#include "tensor/file_names.h"

namespace pulse {
namespace {

// Walks a stream from its first version, carrying the weights along in a temporary mirror.
class Audit {
 public:
  Audit(const Stream& stream, const Trust& trust, const RunOptions& run, fs::path seed)
      : history_(stream, trust, run.cancel),
        seed_(std::move(seed)),
        run_(run),
        quiet_{run.threads, run.cancel},
        mirror_(Mirror::Backing::kTemporaryFiles, spool_folder({}), run) {}

  StreamCheck run() {
    const std::optional<uint64_t> newest = history_.newest();
    if (!newest) history_.fail_no_stream();
    head_ = *newest;
    check_.versions = head_ + 1;
    read_floor();
    for (uint64_t version = 0; version <= head_; ++version) {
      history_.read_ahead_up(version, 0, head_);
      visit(version);
      run_.observer.progress({"verify", check_.downloaded_bytes, 0});
    }
    return check_;
  }

 private:
  void read_floor() {
    floor_ = std::min(head_, read_number(history_.store(), keys::kFloor, run_.cancel).value_or(0));
  }

  // Runs `action`. If that finds damage, it notes the problem and returns false.
  template <typename Action>
  bool passes(const Action& action) {
    try {
      action();
      return true;
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      check_.problems.emplace_back(error.what());
      return false;
    }
  }

  void visit(uint64_t version) {
    const size_t earlier_problems = check_.problems.size();
    const ManifestPtr before = std::exchange(last_, nullptr);
    const bool had_base = std::exchange(restored_, false);
    if (!passes([&] { last_ = history_.manifest(version); })) return;
    const Manifest& manifest = *last_;
    if (check_.stream_id.empty()) {
      check_.stream_id = manifest.stream;
      pins_ = pin_names(history_, manifest.stream,
                        [&](const Error& error) { check_.problems.emplace_back(error.what()); });
      if (manifest.base_model) check_base_copy(*manifest.base_model);
    }
    const bool follows = manifest.stream == check_.stream_id &&
                         (!before || (manifest.previous == before->hash &&
                                      (manifest.full() || manifest.base == before->target)));
    if (!follows)
      check_.problems.push_back(
          fmt::format("version {} does not follow from the one before it", version));

    std::optional<Payload> anchor;
    if (!manifest.full() && manifest.may_have_anchor())
      passes([&] { anchor = history_.anchor(manifest); });
    if (manifest.full() || (had_base && follows)) {
      restored_ = restore(VersionPayload::of_version(manifest), anchor.has_value());
    } else if (version > floor_) {
      check_objects(manifest);
    }
    if (anchor)
      restored_ = restore(VersionPayload::of_anchor(manifest, *anchor), false) || restored_;

    if (restored_) {
      ++check_.restored;
      if (manifest.has_crc_list) check_crc_list(manifest);
    } else if (version < floor_ && !pins_.contains(version)) {
      ++check_.retired;
    } else if (check_.problems.size() == earlier_problems && (had_base || version <= floor_)) {
      check_.problems.push_back(fmt::format(
          "version {} cannot be restored: no full copy and patches lead to it", version));
    }
  }

  // Whether garbage collection may have deleted it. That deletes a full copy's record before its
  // data, so a copy that still has its record must be there.
  bool may_be_gone(const VersionPayload& payload, bool has_anchor) {
    if (payload.base) return payload.version < floor_ || (payload.version == floor_ && has_anchor);
    return payload.version < floor_ &&
           !history_.store().size(keys::anchor(payload.version), run_.cancel);
  }

  bool restore(const VersionPayload& payload, bool has_anchor) {
    if (may_be_gone(payload, has_anchor) &&
        !history_.store().size(keys::object(payload.data.folder, keys::index_name(0)),
                               run_.cancel)) {
      return false;
    }
    try {
      if (payload.data.on_base && !find_base()) {
        pulse::check_objects(history_.stream().access(), payload.data, {}, payload.target,
                             run_.cancel);
        return false;
      }
      decode(payload);
      if (!payload.base) ++check_.anchors;
      return true;
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      read_floor();
      if (error.code() != Code::kNotFound || !may_be_gone(payload, has_anchor)) {
        check_.problems.push_back(fmt::format("the {} of version {}: {}",
                                              payload.base ? "patch" : "full copy", payload.version,
                                              error.what()));
      }
      return false;
    }
  }

  // Looks for the base once. That it cannot be found is one problem, however many versions need it.
  bool find_base() {
    if (base_) return *base_ != nullptr;
    base_.emplace();
    const BaseModel& model = last_->base_model.value();
    try {
      BaseSearch search(history_.stream(), model,
                        fetch_base_table(history_.stream().access(), model, run_.cancel),
                        {{spool_folder({})}, run_, seed_});
      search.search_everywhere();
      check_.downloaded_bytes += search.take_downloaded_bytes();
      base_ = search.tensors();
    } catch (const Error& error) {
      if (!is_damage(error) && error.code() != Code::kWrongBase) throw;
      check_.problems.emplace_back(error.what());
    }
    return *base_ != nullptr;
  }

  // A base that is found on this machine would hide damage to the copy that others depend on.
  void check_base_copy(const BaseModel& model) {
    const StreamAccess& access = history_.stream().access();
    passes([&] {
      with_context("the stream's copy of its base, which `pulse detach` replaces", [&] {
        const std::optional<VersionPayload> copy = find_base_copy(access, model, run_.cancel);
        if (!copy) return;
        pulse::check_objects(access, copy->data, {}, copy->target, run_.cancel);
        check_.downloaded_bytes += copy->data.bytes;
      });
    });
  }

  void decode(const VersionPayload& payload) {
    MirrorHolder holder(mirror_, {.overwrite = true});
    const Weights* base = payload.base ? holder.weights().get() : nullptr;
    Download download(history_.stream(), {payload}, payload.base ? base->layout() : nullptr, base,
                      {.spool = spool_folder({}), .base_model = base_.value_or(nullptr)},
                      run_.cancel);
    if (restored_) {
      // The patch has already brought the mirror to this version, and a bad anchor must not
      // overwrite it.
      download.check_decodes_to(payload.target.weights, quiet_);
    } else {
      stage_verified(holder, download, *last_, quiet_)->commit(*last_);
    }
    check_.downloaded_bytes += download.bytes();
  }

  void check_crc_list(const Manifest& manifest) {
    try {
      fetch_crc_list(history_.stream().access(), manifest, *mirror_.label()->layout, run_.cancel);
    } catch (const Error& error) {
      if (!is_damage(error)) throw;
      // A collector may have begun to delete the version.
      read_floor();
      if (error.code() == Code::kNotFound && manifest.version < floor_) return;
      check_.problems.push_back(
          fmt::format("the list of CRCs of version {}: {}", manifest.version, error.what()));
    }
  }

  // Checks only the hashes of a patch's objects, since its base could not be rebuilt.
  void check_objects(const Manifest& manifest) {
    passes([&] {
      with_context(fmt::format("the patch of version {}", manifest.version),
                   [&] { check_patch_objects(history_.stream().access(), manifest, run_.cancel); });
      check_.downloaded_bytes += manifest.data.bytes;
    });
  }

  History history_;
  fs::path seed_;
  std::optional<BaseTensorsPtr> base_;  // Empty until it is needed, and null if it is not found.
  const RunOptions& run_;
  RunOptions quiet_;
  Mirror mirror_;
  uint64_t head_ = 0;
  uint64_t floor_ = 0;
  std::map<uint64_t, std::vector<std::string>> pins_;
  ManifestPtr last_;
  bool restored_ = false;  // The mirror holds `last_`.
  StreamCheck check_;
};

}  // namespace

StreamCheck verify_stream(const Stream& stream, const Trust& trust, const RunOptions& run,
                          const fs::path& seed) {
  check_seed_exists(seed);
  return Audit(stream, trust, run, seed).run();
}

CheckpointCheck verify_checkpoint(const fs::path& checkpoint, const RunOptions& run) {
  std::error_code absent;
  const bool pulled = fs::exists(checkpoint / kRecordName, absent);
  const std::optional<FolderRecord> record = pulled ? FolderRecord::read(checkpoint) : std::nullopt;
  const std::optional<Position> position =
      record ? Position::from_notes(record->notes) : std::nullopt;
  if (pulled && !position) {
    fail(Code::kCorrupt, "{} is damaged; pull again to repair it",
         quote((checkpoint / kRecordName).string()));
  }
  Checkpoint::Options options;
  if (record) {
    options.only_files.emplace();
    for (const auto& file : record->files) options.only_files->push_back(file.first);
  }
  const std::unique_ptr<Checkpoint> weights = Checkpoint::open(checkpoint, options);
  note_left_out(*weights, run.observer);
  const Hash digest = read_digest(*weights, run);
  weights->check_unchanged();
  if (position && position->state != State{digest, weights->layout()->files_digest()}) {
    fail(Code::kCorrupt,
         "{} is damaged: its {} are not those of version {}; pull again to repair it",
         quote(checkpoint.string()),
         digest == position->state.weights ? "headers or side files" : "weights",
         position->version);
  }
  return {describe_checkpoint(*weights->layout(), digest),
          position ? std::optional(position->version) : std::nullopt};
}

}  // namespace pulse
