#include "receive/puller.h"

#include "receive/catch_up.h"
#include "receive/seed.h"

namespace pulse {

void Puller::Impl::open() {
  if (folder_) return;
  std::unique_ptr<TargetFolder> opened = TargetFolder::open(path_);
  if (const auto record = opened->record()) held_ = Position::from_notes(record->notes);
  folder_ = std::move(opened);
}

Arrival Puller::Impl::move_to(History& history, const ManifestPtr& target) {
  const ReaderOptions& options = watcher_.options();
  FolderHolder holder(*folder_, held_);
  if (holder.is_damaged()) {
    options.observer.warn(fmt::format("files in {} are missing or damaged, and will be replaced",
                                      quote(folder_->path().string())));
  }
  const fs::path scratch = folder_->scratch();
  if (!fetched_) fetched_ = std::make_shared<FetchedObjects>(history.stream(), scratch);
  CaughtUp version = catch_up(holder, history, target,
                              {{scratch, scratch / "download", false, options.observer, fetched_},
                               {options.threads, history.cancel(), options.observer},
                               options.seed});
  // The spool is in the scratch folder, which the commit removes.
  version.download.reset();
  fetched_.reset();
  const auto applied = std::chrono::steady_clock::now();
  version.staged->commit(*target);
  held_ = Position::of(*target);
  checked_ = true;

  Arrival arrival = version.arrival;
  arrival.repaired = arrival.repaired || holder.is_damaged();
  arrival.from_seed = version.from_named_seed || (arrival.from_seed && !holder.was_pulled());
  arrival.commit = std::chrono::steady_clock::now() - applied;
  arrival.lag = lag_of(arrival.info);
  return arrival;
}

std::optional<Arrival> Puller::Impl::pull_through(const Stream& stream, const Selector& selector,
                                                  const Cancel& cancel) {
  std::optional<Arrival> arrival;
  const auto go = [&](History& history, const ManifestPtr& target) {
    if (checked_ && held_ && held_->manifest == target->hash && folder_->looks_intact()) return;
    arrival = move_to(history, target);
    watcher_.report_arrival(arrival->info);
    monitor_.received(*arrival);
    monitor_.serves(arrival->info);
  };
  monitor_.follows(watcher_.pin_of(selector));
  try {
    open();
    watcher_.with_selected_version(stream, selector, held_, cancel, go);
  } catch (const Error& error) {
    monitor_.failed(error);
    throw;
  }
  monitor_.checked(watcher_.newest_seen());
  return arrival;
}

std::optional<Arrival> Puller::Impl::try_pull(const Selector& selector, const Deadline& deadline,
                                              const Cancel& cancel) {
  std::optional<Arrival> arrival;
  retrier_.try_once(
      deadline, [&](const Stream& stream) { arrival = pull_through(stream, selector, cancel); });
  return arrival;
}

std::optional<Arrival> Puller::Impl::pull(const Selector& selector, const Deadline& deadline,
                                          const Cancel& cancel) {
  std::optional<Arrival> arrival;
  retrier_.repeat(
      deadline, cancel, [&](Code code) { return may_pass(code, watcher_.has_worked()); },
      [&](const Stream& stream) { arrival = pull_through(stream, selector, cancel); });
  return arrival;
}

std::optional<Arrival> Puller::Impl::recall(const Cancel& cancel) {
  open();
  std::optional<TargetFolder::Record> record = folder_->record();
  if (!held_ || !record) return std::nullopt;
  const std::chrono::milliseconds time(std::strtoll(record->notes["time_ms"].c_str(), nullptr, 10));
  Arrival arrival{{held_->stream, held_->version, held_->step, UnixTime(time)}};
  VersionInfo& info = arrival.info;
  info.signer = record->notes["signer"];
  const Trust& trust = watcher_.options().trust;
  const auto is_signer = [&](const PublicKey& key) { return key.hex() == info.signer; };
  if ((!trust.stream_id.empty() && trust.stream_id != info.stream_id) ||
      (!trust.keys.empty() && std::none_of(trust.keys.begin(), trust.keys.end(), is_signer))) {
    return std::nullopt;
  }
  try {
    const CheckpointInfo found =
        verify_checkpoint(folder_->path(), {watcher_.options().threads, cancel}).info;
    info.digest = found.digest;
    info.counts = {found.tensors, found.dense_bytes};
  } catch (const Error&) {
    cancel.check();
    return std::nullopt;
  }
  checked_ = true;
  arrival.lag = lag_of(info);
  return arrival;
}

Puller::Puller(const Stream& stream, const fs::path& folder, ReaderOptions options) {
  if (folder.empty()) fail(Code::kInvalidArgument, "the folder's name is empty");
  if (is_place_of(stream, folder.string())) {
    fail(Code::kInvalidArgument, "{} is the stream itself; pull into another folder",
         quote(folder.string()));
  }
  options.seed = absolute_seed(options.seed);
  impl_ = std::make_unique<Impl>(stream, fs::absolute(folder), std::move(options));
}

Puller::~Puller() = default;

std::optional<Arrival> Puller::pull(const Selector& selector, const Cancel& cancel) {
  return impl_->pull(selector, Deadline(std::nullopt), cancel);
}

std::optional<Arrival> Puller::recall(const Cancel& cancel) { return impl_->recall(cancel); }

std::optional<uint64_t> Puller::newest_version() const { return impl_->watcher().newest_seen(); }

}  // namespace pulse
