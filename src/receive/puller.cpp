#include "holder/folder_holder.h"
#include "receive/catch_up.h"
#include "stream/watcher.h"

namespace pulse {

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
    FolderHolder holder(*folder, held);
    if (holder.is_damaged()) {
      options.observer.warn(fmt::format("files in {} are missing or damaged, and will be replaced",
                                        quote(folder->path().string())));
    }
    const fs::path scratch = folder->scratch();
    CaughtUp version = catch_up(holder, history, target,
                                {{scratch, scratch / "download", false, options.observer},
                                 {options.threads, history.cancel(), options.observer},
                                 options.seed});
    version.download.reset();  // Its spool is in the scratch folder, which the commit removes.
    const auto applied = std::chrono::steady_clock::now();
    version.staged->commit(*target);
    held = Position::of(*target);
    checked = true;

    Arrival arrival = version.arrival;
    arrival.repaired = arrival.repaired || holder.is_damaged();
    arrival.from_seed = version.from_named_seed || (arrival.from_seed && !holder.was_pulled());
    arrival.commit = std::chrono::steady_clock::now() - applied;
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
