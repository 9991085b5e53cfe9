#pragma once

#include "base/fork_guard.h"
#include "pulse/stream.h"

// This folder tells others how a publisher or a follower is doing. PublisherMetrics and
// FollowerMonitor keep the figures. MetricsExport gives them to Prometheus, through a file or a
// MetricsServer, and follower_report.h has the records that `pulse status` lists.
namespace pulse {

// A count of durations and their sum, which is a Prometheus summary with no quantiles.
struct Durations {
  uint64_t count = 0;
  Seconds sum{};

  void add(Seconds duration) {
    ++count;
    sum += duration;
  }
};

// Collects samples, and writes them in Prometheus's text format.
class Metrics {
 public:
  // Every later sample gets these labels.
  void set_labels(const Metadata& labels);

  // A gauge with no value is left out.
  void gauge(const std::string& name, std::string_view help, std::optional<double> value);
  void timestamp(const std::string& name, std::string_view help, std::optional<UnixTime> time);
  void counter(const std::string& name, std::string_view help, uint64_t value);
  void summary(const std::string& name, std::string_view help, const Durations& durations);

  [[nodiscard]] std::string text() const;

 private:
  // The format wants all samples of one name together, under one heading.
  std::string& family(const std::string& name, std::string_view type, std::string_view help);

  std::string labels_;
  std::map<std::string, std::string> families_;
};

// Exports one object's metrics for as long as it lives. The objects of a process that name the same
// target share it, and must differ in their labels.
class MetricsExport {
 public:
  using Collect = std::function<void(Metrics&)>;

  // `target` is HOST:PORT, or a file that ends in .prom. Throws if it cannot be used. `collect` is
  // called from other threads.
  MetricsExport(const std::string& target, Metadata labels, Collect collect,
                const Observer& observer);
  MetricsExport(const MetricsExport&) = delete;
  MetricsExport& operator=(const MetricsExport&) = delete;
  // A file is written once more, and stays.
  ~MetricsExport();

 private:
  class Target;

  Metadata labels_;
  std::shared_ptr<Target> target_;
  ForkGuard fork_;
};

// `text` with U+FFFD in place of bytes that are not UTF-8.
std::string valid_utf8(const std::string& text);

}  // namespace pulse
