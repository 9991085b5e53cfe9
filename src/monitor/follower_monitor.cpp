#include "monitor/follower_monitor.h"

#include <unistd.h>

#include <array>
#include <mutex>

#include "monitor/follower_report.h"
#include "monitor/metrics.h"
#include "store/key.h"
#include "stream/times.h"

namespace pulse {
namespace {

std::string default_follower_name(const std::string& job) {
  static std::atomic<unsigned> unnamed = 0;
  std::array<char, 65> buffer{};
  ::gethostname(buffer.data(), buffer.size() - 1);
  const std::string host = is_key(buffer.data()) ? buffer.data() : "host";
  if (!job.empty()) return fmt::format("{}-{:.6}", host, to_hex(sha256(view_of(job))));
  const unsigned number = ++unnamed;
  return fmt::format("{}-{}{}", host, ::getpid(), number == 1 ? "" : fmt::format("-{}", number));
}

}  // namespace

struct FollowerMonitor::Impl {
  // Runs `change` on the figures, which are first brought up to date.
  void update(const std::function<void()>& change) {
    const std::lock_guard lock(mutex);
    if (served_version) {
      const std::optional<uint64_t> version = served_version();
      if (!version) set_served(std::nullopt);
      if (version && last_received && last_received->version == version) set_served(last_received);
    }
    change();
  }

  void set_served(const std::optional<VersionInfo>& version) {
    if (version && (!served || served->version != version->version)) lag = age_of(version->time);
    if (version) report.stream_id = version->stream_id;
    served = version;
  }

  void collect(Metrics& out) const {
    const std::string name = "pulse_follower_";
    out.gauge(name + "ready", "1 while a whole version is served.", served && !stopping);
    out.gauge(name + "newest_version", "The newest version seen in the store.", newest_version);
    if (served) {
      out.gauge(name + "version", "The version that is served.", served->version);
      out.gauge(name + "step", "The trainer's step for that version.", served->step);
      out.timestamp(name + "version_timestamp_seconds", "When that version was committed.",
                    served->time);
      out.gauge(name + "lag_seconds", "From that version's commit until it was served.",
                lag.count());
      out.gauge(name + "lag_versions", "How many versions are newer than the one that is served.",
                std::max(newest_version.value_or(0), served->version) - served->version);
    }
    out.timestamp(name + "last_success_timestamp_seconds", "When a try last succeeded.", succeeded);
    out.gauge(name + "consecutive_failures", "Failed tries since then.", failures);
    out.counter(name + "failures_total", "Failed tries.", all_failures);
    out.counter(name + "downloaded_bytes_total", "Bytes of patches and anchors.", downloaded_bytes);
    out.summary(name + "update_duration_seconds", "The time to download and verify a version.",
                updates);
  }

  FollowerReport current_report(bool is_last) {
    FollowerReport now;
    update([&] {
      now = report;
      now.state = failures > 0 ? "retrying" : served ? "following" : "starting";
      if (is_last) now.state = failures > 0 ? "failed" : "stopped";
      if (!served) return;
      now.version = served->version;
      now.step = served->step;
      now.lag = lag;
    });
    now.time = unix_now();
    return now;
  }

  // Writes the report if it has news, or if readers would otherwise take the follower for dead.
  void send_report(bool is_last, const Cancel& cancel) {
    FollowerReport now = current_report(is_last);
    if (!place) return;
    if (sent && now.state == sent->state && now.version == sent->version &&
        std::chrono::abs(now.time - sent->time) < kReportPeriod) {
      return;
    }
    try {
      place->put(key, encode_report(now), false, cancel);
      is_failing = false;
    } catch (const std::exception& error) {
      if (stopping && !is_last) return;
      if (!std::exchange(is_failing, true))
        observer.warn(fmt::format("cannot report to {}: {}", place->describe(), error.what()));
    }
    sent = std::move(now);
  }

  Observer observer;
  ServedVersion served_version;
  std::shared_ptr<Store> place;
  std::string key;

  std::mutex mutex;       // Guards the figures.
  FollowerReport report;  // Without the state, the version and the time.
  std::optional<VersionInfo> last_received;
  std::optional<VersionInfo> served;
  Seconds lag{};
  std::optional<uint64_t> newest_version;
  std::optional<UnixTime> succeeded;
  uint64_t failures = 0;
  uint64_t all_failures = 0;
  uint64_t downloaded_bytes = 0;
  Durations updates;

  std::optional<FollowerReport> sent;
  bool is_failing = false;
  std::atomic<bool> stopping = false;
  std::optional<MetricsExport> metrics;
  std::shared_ptr<void> reporter;
};

FollowerMonitor::FollowerMonitor(const Stream& stream, const ReaderOptions& options,
                                 const std::string& job, ServedVersion served) {
  constexpr Seconds kShortestReportPeriod{1};
  const Reporting& reporting = options.reporting;
  if (reporting.place.empty() && reporting.metrics.empty()) return;
  impl_ = std::make_shared<Impl>();
  Impl& self = *impl_;
  self.observer = options.observer;
  self.served_version = std::move(served);
  self.report.name = reporting.name.empty() ? default_follower_name(job) : reporting.name;
  self.key = report_key(self.report.name, stream);
  if (!reporting.place.empty()) {
    self.place = with_context("the place for reports", [&] { return open_store(reporting.place); });
    require_writable(*self.place, "report to");
  }
  if (!reporting.metrics.empty()) {
    self.metrics.emplace(
        reporting.metrics, Metadata{{"stream", stream.describe()}, {"follower", self.report.name}},
        [&self](Metrics& out) { self.update([&] { self.collect(out); }); }, self.observer);
  }
  self.reporter = steady_timer()->repeat(kShortestReportPeriod, [&self](const Cancel& stop) {
    self.send_report(false, stop.child(2 * kReportPeriod));
  });
}

FollowerMonitor::~FollowerMonitor() {
  constexpr Seconds kPatience{3};
  if (!impl_) return;
  if (fork_.in_child()) {
    leak(std::move(impl_));
    return;
  }
  impl_->stopping = true;
  impl_->reporter.reset();
  impl_->send_report(true, Cancel().child(kPatience));
}

void FollowerMonitor::follows(const std::string& channel) {
  if (impl_) impl_->update([&] { impl_->report.channel = channel; });
}

void FollowerMonitor::checked(std::optional<uint64_t> newest_version) {
  if (!impl_) return;
  impl_->update([&] {
    if (newest_version) impl_->newest_version = newest_version;
    impl_->succeeded = unix_now();
    impl_->failures = 0;
  });
}

void FollowerMonitor::failed(const Error& error) {
  if (error.code() != Code::kCancelled) failed(code_name(error.code()), error.what());
}

void FollowerMonitor::failed(std::string_view code, const std::string& message) {
  if (!impl_) return;
  impl_->update([&] {
    ++impl_->failures;
    ++impl_->all_failures;
    impl_->report.last_error = {std::string(code), message, unix_now()};
  });
}

void FollowerMonitor::received(const Arrival& arrival) {
  if (!impl_) return;
  impl_->update([&] {
    impl_->last_received = arrival.info;
    impl_->report.stream_id = arrival.info.stream_id;
    impl_->downloaded_bytes += arrival.downloaded_bytes;
    impl_->updates.add(arrival.plan + std::max(arrival.download, arrival.apply) + arrival.commit);
  });
}

void FollowerMonitor::serves(const std::optional<VersionInfo>& version) {
  if (impl_) impl_->update([&] { impl_->set_served(version); });
}

}  // namespace pulse
