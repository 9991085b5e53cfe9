#include "fleet/backfill.h"
#include "fleet/version_copier.h"
#include "monitor/follower_monitor.h"
#include "stream/timed_stream.h"

namespace pulse {
namespace {

// The parts of one copy.
struct Copier {
  Copier(const Stream& source, const Stream& destination, const CopyOptions& options,
         PayloadCopier::Priority backfill_priority)
      : replica(source, destination, options),
        versions(replica),
        pins(replica),
        backfill(replica, pins, backfill_priority),
        monitor(source, {.observer = options.observer, .reporting = options.reporting},
                destination.describe()),
        renewal(destination.access().timer->repeat(ReplicaRecord::kRenewalPeriod,
                                                   [this](const Cancel& stop) { renew(stop); })) {}

  void renew(const Cancel& stop) {
    try {
      if (!is_stuck) replica.renew_claim(stop.child(ReplicaRecord::kLifetime));
    } catch (const Error& error) {
      // The other parts meet an outage too, and report it.
      if (error.code() == Code::kFenced) is_fenced = true;
    }
  }

  CopyReport take_report() {
    CopyReport report = replica.take_report();
    if (report.versions > 0 || report.bytes > 0)
      monitor.received({.info = report.newest, .downloaded_bytes = report.bytes, .download = busy});
    busy = {};
    monitor.serves(report.newest);
    return report;
  }

  void catch_up(const Stream& source, const Cancel& cancel) {
    if (is_fenced) replica.check_claim(cancel);
    const auto began = std::chrono::steady_clock::now();
    versions.catch_up(source, cancel);
    busy = std::chrono::steady_clock::now() - began;
    monitor.checked(versions.source_version());
  }

  Replica replica;
  VersionCopier versions;
  PinCopier pins;
  Backfill backfill;
  FollowerMonitor monitor;
  Seconds busy{};                      // How long the last `catch_up` took.
  std::atomic<bool> is_stuck = false;  // Readers should then go elsewhere.
  std::atomic<bool> is_fenced = false;
  std::shared_ptr<void> renewal;  // Last, so that it stops before the rest is destroyed.
};

void copy_once(Copier& copier, const Cancel& cancel) {
  // A pin may name a version that came while the others were being copied.
  constexpr unsigned kMostRounds = 3;
  Replica& replica = copier.replica;
  copier.catch_up(replica.source(), cancel);
  bool pins_wait = copier.backfill.run(cancel);
  for (unsigned round = 1; pins_wait && round < kMostRounds; ++round) {
    copier.catch_up(replica.source(), cancel);
    copier.backfill.run(cancel);
    pins_wait = copier.pins.carry(cancel).for_versions;
  }
  copier.renewal.reset();
  replica.renew_claim(cancel);
  if (const std::set<std::string> problems = replica.problems(); !problems.empty()) {
    fail(Code::kCorrupt, "the replica has reached version {}, but {}{}", replica.head()->version,
         *problems.begin(),
         problems.size() == 1 ? "" : fmt::format(" (and {} more)", problems.size() - 1));
  }
}

// Runs the parts of a copy side by side, so that neither a version nor a pin waits for an anchor.
class CopyLoop {
 public:
  CopyLoop(const Stream& source, const Stream& destination, const CopyOptions& options,
           Seconds poll, const Cancel& cancel)
      : copier_(source, destination, options, PayloadCopier::Priority::kAfterNewVersions),
        observer_(options.observer),
        poll_(poll),
        stop_(cancel.child()),
        outage_(observer_) {}

  void run(const std::function<void(const CopyReport&)>& on_change) {
    const auto pins = in_background([this](const Cancel& stop) { copier_.pins.carry(stop); });
    const auto rest = in_background([this](const Cancel& stop) { copier_.backfill.run(stop); });
    try {
      for (bool has_reported = false;;) {
        const Seconds pause = try_to_catch_up();
        if (has_worked_) {
          const CopyReport report = copier_.take_report();
          if ((!std::exchange(has_reported, true) || has_news(report)) && on_change)
            on_change(report);
        }
        stop_.sleep(pause);
      }
    } catch (const Error& error) {
      if (error.code() != Code::kCancelled) throw;
    }
    if (const std::lock_guard lock(mutex_); fatal_) std::rethrow_exception(fatal_);
  }

 private:
  static bool has_news(const CopyReport& report) {
    return report.versions + report.anchors + report.repaired + report.deleted_objects > 0 ||
           !report.pins.empty();
  }

  // Returns the time to wait before the next try.
  Seconds try_to_catch_up() {
    constexpr Seconds kLongestSilence{15};
    Replica& replica = copier_.replica;
    try {
      try {
        const TimedStream timed(replica.source(), {SteadyTime(), kLongestSilence}, outage_);
        copier_.catch_up(timed.stream(), stop_);
        has_worked_ = true;
      } catch (const Watcher::Absent& absent) {
        if (replica.head()) throw;
        // Followers that know of the replica then wait for it, and do not all turn to the source.
        replica.claim(nullptr, stop_);
        if (!std::exchange(has_said_waiting_, true))
          observer_.note(fmt::format("waiting: {}", absent.what()));
      }
      copier_.is_stuck = false;
      outage_.ended();
      return poll_;
    } catch (const Error& error) {
      copier_.is_stuck = true;
      return std::max(poll_, pause_after(error, outage_));
    }
  }

  // Call it from a catch block. It rethrows what trying again cannot cure.
  Seconds pause_after(const Error& error, Outage& outage) {
    copier_.monitor.failed(error);
    if (!follower_retries(error.code(), has_worked_)) throw;
    return outage.failed(error);
  }

  std::shared_ptr<void> in_background(std::function<void(const Cancel&)> work) {
    constexpr Seconds kShortestPeriod{1};
    auto job = [this, work = std::move(work),
                outage = Outage(observer_)](const Cancel& stop) mutable {
      if (!has_worked_) return;
      try {
        try {
          work(stop);
          outage.ended();
        } catch (const Error& error) {
          stop.check();
          stop.sleep(pause_after(error, outage));
        }
      } catch (const std::exception&) {
        if (stop.cancelled()) return;
        const std::lock_guard lock(mutex_);
        fatal_ = std::current_exception();
        stop_.cancel();
      }
    };
    return copier_.replica.stream().access().timer->repeat(std::max(poll_, kShortestPeriod),
                                                           std::move(job));
  }

  Copier copier_;
  const Observer& observer_;
  const Seconds poll_;
  Cancel stop_;
  Outage outage_;
  std::atomic<bool> has_worked_ = false;
  bool has_said_waiting_ = false;
  std::mutex mutex_;
  std::exception_ptr fatal_;  // From the background.
};

}  // namespace

CopyReport copy_stream(const Stream& source, const Stream& replica, const CopyOptions& options,
                       const Cancel& cancel) {
  Copier copier(source, replica, options, PayloadCopier::Priority::kFirst);
  try {
    copy_once(copier, cancel);
  } catch (const Error& error) {
    copier.monitor.failed(error);
    throw;
  }
  return copier.take_report();
}

void keep_copying(const Stream& source, const Stream& replica, const CopyOptions& options,
                  Seconds poll, const std::function<void(const CopyReport&)>& on_change,
                  const Cancel& cancel) {
  if (!(poll > Seconds::zero()))
    fail(Code::kInvalidArgument, "the poll interval must be above zero");
  CopyLoop(source, replica, options, poll, cancel).run(on_change);
}

}  // namespace pulse
