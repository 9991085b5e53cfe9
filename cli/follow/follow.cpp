#include "follow/follow.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "follow/folder_updater.h"
#include "stream/outage.h"
#include "stream/timed_stream.h"
#include "stream/watcher.h"

namespace pulse {
namespace {

// After this many failures of the command, a newer version may take the place of the one that
// fails, so that one version which the engine rejects cannot hold it back for ever.
constexpr unsigned kTriesOfOneVersion = 3;
constexpr Seconds kShortestBackoff{0.25};
// How long a restarted worker waits for a silent store before it serves what its folder holds.
constexpr Seconds kSilenceBeforeAdopting{15};

class Follower {
 public:
  Follower(const Stream& stream, FolderUpdater& updater, const DeliveryOptions& delivery,
           const FollowOptions& options, const Cancel& cancel)
      : stream_(stream),
        updater_(updater),
        delivery_(delivery),
        options_(options),
        cancel_(cancel),
        outage_(delivery.reader.observer, std::max(options.poll, kShortestBackoff)) {}

  void run() {
    for (;;) {
      cancel_.check();
      pause_ = options_.poll;
      if (!updater_.pending() || failed_commands_ >= kTriesOfOneVersion) try_pull();
      if (const std::optional<Delivery> delivered = try_command()) {
        if (options_.on_delivery) options_.on_delivery(*delivered);
        if (options_.until && delivered->arrival.info.version >= *options_.until) return;
      }
      if (pulled_ && updater_.status().failures == 0) report_recovery();
      cancel_.sleep(pause_);
    }
  }

 private:
  void try_pull() {
    try {
      pulled_ = false;
      const bool may_adopt = !updater_.status().folder_version && !tried_adopting_;
      const TimedStream::Limits limits{may_adopt ? SteadyTime() : SteadyTime::max(),
                                       kSilenceBeforeAdopting};
      updater_.pull(TimedStream(stream_, limits, outage_).stream());
      pulled_ = true;
    } catch (const Error& error) {
      if (!follower_retries(error.code(), updater_.status().folder_version.has_value())) throw;
      const bool unpublished = error.code() == Code::kNotFound && is_unpublished(error);
      retry_later(error, unpublished);
      // A worker that restarts during an outage serves the weights that are in its folder.
      if (!unpublished && !updater_.status().folder_version &&
          !std::exchange(tried_adopting_, true))
        updater_.adopt_folder();
    }
  }

  std::optional<Delivery> try_command() {
    if (!updater_.pending()) return std::nullopt;
    try {
      Delivery delivered = updater_.finish_delivery();
      failed_commands_ = 0;
      return delivered;
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) throw;
      ++failed_commands_;
      retry_later(error, false);
      return std::nullopt;
    }
  }

  // Whether what is wanted has yet to be published or pinned.
  [[nodiscard]] bool is_unpublished(const Error& error) const {
    if (delivery_.selector.pin && dynamic_cast<const Watcher::Absent*>(&error) != nullptr)
      return true;
    const std::optional<uint64_t>& newest = updater_.status().newest_version;
    return !newest || delivery_.selector.version > newest;
  }

  void retry_later(const Error& error, bool unpublished) {
    updater_.record_retry(error);
    if (!unpublished) {
      pause_ = std::max(options_.poll, outage_.failed(error));
      return;
    }
    if (!updater_.pending()) outage_.ended();
    if (std::exchange(awaited_, error.what()) != error.what()) {
      delivery_.reader.observer.note(fmt::format("waiting: {}", error.what()));
    }
  }

  void report_recovery() {
    outage_.ended();
    awaited_.clear();
  }

  const Stream& stream_;
  FolderUpdater& updater_;
  const DeliveryOptions& delivery_;
  const FollowOptions& options_;
  const Cancel& cancel_;
  Outage outage_;
  Seconds pause_{};  // Before the next try.
  unsigned failed_commands_ = 0;
  bool pulled_ = false;  // Whether the last pull succeeded.
  bool tried_adopting_ = false;
  std::string awaited_;  // What the trainer has yet to publish, as last reported.
};

}  // namespace

Delivery deliver(const Stream& stream, const std::filesystem::path& folder,
                 const DeliveryOptions& delivery, const Cancel& cancel) {
  FolderUpdater updater(stream, folder, delivery, cancel);
  Delivery delivered;
  updater.run_and_record([&] {
    updater.pull(PatientStream(stream, delivery.reader.observer).stream());
    delivered = updater.finish_delivery();
  });
  return delivered;
}

void follow(const Stream& stream, const std::filesystem::path& folder,
            const DeliveryOptions& delivery, const FollowOptions& options, const Cancel& cancel) {
  if (!(options.poll > Seconds::zero())) {
    fail(Code::kInvalidArgument, "the poll interval must be above zero");
  }
  FolderUpdater updater(stream, folder, delivery, cancel);
  try {
    updater.run_and_record([&] { Follower(stream, updater, delivery, options, cancel).run(); });
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled) throw;
  }
}

}  // namespace pulse
