#include "checkpoint/writer.h"
#include "folder/target_folder.h"
#include "patch/checkpoint_notes.h"
#include "receive/journey.h"
#include "stream/watcher.h"
#include "tensor/file_names.h"

namespace pulse {
namespace {

using Clock = std::chrono::steady_clock;

std::unique_ptr<Checkpoint> try_open(const fs::path& folder,
                                     std::optional<std::vector<std::string>> files) {
  try {
    return Checkpoint::open(folder, {"", std::move(files)});
  } catch (const Error&) {
    return nullptr;
  }
}

// What the folder has now.
struct Contents {
  std::unique_ptr<Checkpoint> checkpoint;
  bool pulled = false;    // An earlier pull made it.
  bool recorded = false;  // That pull's record can be read.
  bool as_held = false;   // Its headers and side files are those of the held version.
};

Contents read_contents(const TargetFolder& folder, const std::optional<Position>& held) {
  std::error_code absent;
  Contents contents;
  contents.pulled = fs::exists(folder.path() / kRecordName, absent);
  std::optional<TargetFolder::Record> record = folder.record();
  contents.recorded = record.has_value();
  if (!record) {
    contents.checkpoint = try_open(folder.path(), std::nullopt);
    return contents;
  }
  contents.checkpoint = try_open(folder.path(), record->files);
  contents.as_held = held && contents.checkpoint &&
                     contents.checkpoint->layout()->files_digest() == held->state.files;
  if (!contents.checkpoint) {
    // With only a side file lost, the weights still save a download.
    std::erase_if(record->files, [](const std::string& file) { return !is_safetensors(file); });
    contents.checkpoint = try_open(folder.path(), record->files);
  }
  return contents;
}

// For a folder that was found to have the weights of `version`. What else `found` lists as side
// files is the user's.
void claim_copy(TargetFolder& folder, const Layout& found, const Layout& version) {
  std::vector<FileEntry> files = found.files();
  std::erase_if(files, [&](const FileEntry& file) {
    return !file.holds_tensors && !is_shard_index(file.path) && !version.find_file(file.path);
  });
  folder.claim(*Layout::from_files(std::move(files), &found));
}

}  // namespace

struct Puller::Impl {
  fs::path path;
  Watcher watcher;
  std::unique_ptr<TargetFolder> folder;
  std::optional<Position> held;
  bool checked = false;  // This process has read every byte of the folder.

  void open() {
    std::unique_ptr<TargetFolder> opened = TargetFolder::open(path);
    if (const auto record = opened->record()) held = Position::from_notes(record->notes);
    folder = std::move(opened);
  }

  Arrival move_to(History& history, const ManifestPtr& target) {
    const ReaderOptions& options = watcher.options();
    const RunOptions run{options.threads, history.cancel(), options.observer};
    const fs::path scratch = folder->scratch();
    Journey journey(history, target, {scratch, scratch / "download", false, options.observer}, run);

    const Contents contents = read_contents(*folder, held);
    const Checkpoint* present = contents.checkpoint.get();
    const bool damaged = held ? !contents.as_held : contents.pulled && !contents.recorded;
    if (damaged) {
      options.observer.warn(fmt::format("files in {} are missing or damaged, and will be replaced",
                                        quote(folder->path().string())));
    }
    std::unique_ptr<Checkpoint> seed;
    if (contents.as_held) {
      journey.hold({*held, present->layout(), present});
    } else if (present != nullptr && journey.try_seed(*present)) {
      if (!contents.recorded) claim_copy(*folder, *present->layout(), *journey.holding()->layout);
    } else if (!options.seed.empty()) {
      seed = Checkpoint::open(options.seed, {});
      journey.use_seed(*seed, options.seed);
    }

    bool in_place = false;
    journey.travel([&](Download& download) {
      const Replay& replay = download.replay();
      in_place = present != nullptr && replay.base() == present &&
                 journey.holding()->position.state.weights == target->target.weights &&
                 present->layout()->files_digest() == target->target.files;
      if (in_place) {
        journey.check_arrival(*present, read_crcs(*present, run), run);
        present->check_unchanged();
        return;
      }
      const fs::path staged = folder->stage(*replay.layout(), TargetFolder::Unrecorded::kRefuse);
      const auto writer = CheckpointWriter::to_folder(replay.layout(), staged);
      const ReplayProof proof = replay_all(replay, run, [&](const Range& window, ByteView bytes) {
        writer->write(window.tensor, window.begin, bytes);
      });
      writer->finish();
      if (!target->sha256) {
        journey.check_arrival(replay, proof.crcs, run);
        return;
      }
      // A SHA-256 reads the weights again, which the files give without a second decoding.
      journey.check_arrival(
          *Checkpoint::open(staged, {"", describe_checkpoint(*replay.layout(), {}).files}),
          proof.crcs, run);
    });

    const Clock::time_point applied = Clock::now();
    const Position position = Position::of(*target);
    Metadata notes = position.to_notes();
    notes["signer"] = journey.arrival().info.signer;
    notes["time_ms"] = std::to_string(target->time_ms);
    if (in_place) {
      folder->adopt(*present->layout(), notes);
    } else {
      folder->commit(notes);
    }
    held = position;
    checked = true;
    Arrival arrival = journey.arrival();
    arrival.repaired = arrival.repaired || damaged;
    arrival.from_seed = arrival.from_seed && (seed || !contents.pulled);
    arrival.commit = Clock::now() - applied;
    arrival.lag = lag_of(arrival.info);
    return arrival;
  }
};

Puller::Puller(const Stream& stream, const fs::path& folder, ReaderOptions options) {
  if (folder.empty()) fail(Code::kInvalidArgument, "the folder's name is empty");
  std::error_code absent;
  if (fs::equivalent(stream.describe(), folder, absent)) {
    fail(Code::kInvalidArgument, "{} is the stream itself; pull into another folder",
         quote(folder.string()));
  }
  if (!options.seed.empty()) options.seed = fs::absolute(options.seed);
  impl_ = std::make_unique<Impl>(Impl{fs::absolute(folder), Watcher(stream, std::move(options))});
}

Puller::~Puller() = default;

std::optional<Arrival> Puller::pull(const Selector& selector, const Cancel& cancel) {
  Impl& self = *impl_;
  if (!self.folder) self.open();
  std::optional<Arrival> arrival;
  self.watcher.pursue(selector, self.held, cancel,
                      [&](History& history, const ManifestPtr& target) {
                        if (self.checked && self.held && self.held->manifest == target->hash &&
                            self.folder->looks_intact())
                          return;
                        arrival = self.move_to(history, target);
                        self.watcher.arrived(arrival->info);
                      });
  return arrival;
}

std::optional<Arrival> Puller::recall(const Cancel& cancel) {
  Impl& self = *impl_;
  if (!self.folder) self.open();
  std::optional<TargetFolder::Record> record = self.folder->record();
  if (!self.held || !record) return std::nullopt;
  const std::chrono::milliseconds time(std::strtoll(record->notes["time_ms"].c_str(), nullptr, 10));
  Arrival arrival{{self.held->stream, self.held->version, self.held->step, UnixTime(time)}};
  VersionInfo& info = arrival.info;
  info.signer = record->notes["signer"];
  const Trust& trust = self.watcher.options().trust;
  const auto is_signer = [&](const PublicKey& key) { return key.hex() == info.signer; };
  if ((!trust.stream_id.empty() && trust.stream_id != info.stream_id) ||
      (!trust.keys.empty() && std::none_of(trust.keys.begin(), trust.keys.end(), is_signer))) {
    return std::nullopt;
  }
  try {
    const CheckpointInfo found =
        verify_checkpoint(self.folder->path(), {self.watcher.options().threads, cancel}).info;
    info.digest = found.digest;
    info.counts = {found.tensors, found.dense_bytes};
  } catch (const Error& error) {
    if (error.code() == Code::kCancelled) throw;
    return std::nullopt;
  }
  self.checked = true;
  arrival.lag = lag_of(info);
  return arrival;
}

std::optional<uint64_t> Puller::newest_version() const { return impl_->watcher.newest_seen(); }

}  // namespace pulse
