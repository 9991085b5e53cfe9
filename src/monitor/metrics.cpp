#include "monitor/metrics.h"

#include <mutex>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/timer.h"
#include "monitor/metrics_server.h"

namespace pulse {
namespace {

std::string labels_text(const Metadata& labels) {
  std::string text;
  for (const auto& [name, value] : labels) {
    text += fmt::format("{}{}=\"", text.empty() ? "" : ",", name);
    for (const char letter : valid_utf8(value)) {
      if (letter == '\\' || letter == '"' || letter == '\n') text += '\\';
      text += letter == '\n' ? 'n' : letter;
    }
    text += '"';
  }
  return text;
}

}  // namespace

std::string valid_utf8(const std::string& text) {
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

void Metrics::set_labels(const Metadata& labels) { labels_ = labels_text(labels); }

std::string& Metrics::family(const std::string& name, std::string_view type,
                             std::string_view help) {
  std::string& lines = families_[name];
  if (lines.empty()) lines = fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  return lines;
}

void Metrics::gauge(const std::string& name, std::string_view help, std::optional<double> value) {
  if (value) family(name, "gauge", help) += fmt::format("{}{{{}}} {}\n", name, labels_, *value);
}

void Metrics::timestamp(const std::string& name, std::string_view help,
                        std::optional<UnixTime> time) {
  if (time) gauge(name, help, Seconds(time->time_since_epoch()).count());
}

void Metrics::counter(const std::string& name, std::string_view help, uint64_t value) {
  family(name, "counter", help) += fmt::format("{}{{{}}} {}\n", name, labels_, value);
}

void Metrics::summary(const std::string& name, std::string_view help, const Durations& durations) {
  family(name, "summary", help) += fmt::format("{0}_sum{{{1}}} {2}\n{0}_count{{{1}}} {3}\n", name,
                                               labels_, durations.sum.count(), durations.count);
}

std::string Metrics::text() const {
  std::string text;
  for (const auto& entry : families_) text += entry.second;
  return text;
}

// One address or file, and all the objects that export to it.
class MetricsExport::Target {
 public:
  static std::shared_ptr<Target> shared(const std::string& name, const Observer& observer) {
    struct Open {
      std::mutex mutex;
      std::map<std::string, std::weak_ptr<Target>> targets;
    };
    static auto* const kOpen =
        new PerProcess<Open>;  // Never destroyed, since threads outlive main.
    const std::string key = is_file(name) ? fs::absolute(name).string() : name;
    Open& open = kOpen->get();
    const std::lock_guard lock(open.mutex);
    std::shared_ptr<Target> target = open.targets[key].lock();
    if (!target) open.targets[key] = target = std::make_shared<Target>(key, observer);
    return target;
  }

  Target(std::string name, Observer observer)
      : name_(std::move(name)), observer_(std::move(observer)) {
    constexpr Seconds kRewritePeriod{5};
    if (!is_file(name_)) {
      server_.emplace(name_, [this] { return text(); });
      return;
    }
    make_folders(folder_of(name_));
    write_file();
    rewriter_ = steady_timer()->repeat(kRewritePeriod, [this](const Cancel&) { refresh(); });
  }

  [[nodiscard]] std::string describe() const { return server_ ? server_->url() : name_; }

  void add(const Metadata& labels, Collect collect) {
    const std::lock_guard lock(mutex_);
    if (sources_.emplace(labels, std::move(collect)).second) return;
    fail(Code::kInvalidArgument, "this process already exports {} to {}", labels_text(labels),
         describe());
  }

  void remove(const Metadata& labels) {
    refresh();
    const std::lock_guard lock(mutex_);
    sources_.erase(labels);
    is_ending_ = sources_.empty();
  }

  void refresh() {
    if (server_) return;
    try {
      write_file();
      is_failing_ = false;
    } catch (const std::exception& error) {
      if (!is_failing_.exchange(true))
        observer_.warn(fmt::format("the metrics file is stale: {}", error.what()));
    }
  }

 private:
  static bool is_file(const std::string& name) { return name.ends_with(".prom"); }

  std::string text() {
    Metrics metrics;
    const std::lock_guard lock(mutex_);
    for (const auto& [labels, collect] : sources_) {
      metrics.set_labels(labels);
      collect(metrics);
    }
    return metrics.text();
  }

  void write_file() {
    const std::lock_guard lock(writing_);
    const std::string page = text();
    // The last object's figures stay in the file.
    if (page.empty() && is_ending_) return;
    replace_file(name_, view_of(page), Durability::kSurvivesProcess);
  }

  const std::string name_;
  const Observer observer_;
  std::mutex mutex_;
  std::mutex writing_;
  std::map<Metadata, Collect> sources_;
  std::atomic<bool> is_ending_ = false;
  std::atomic<bool> is_failing_ = false;
  std::optional<MetricsServer> server_;
  std::shared_ptr<void> rewriter_;
};

MetricsExport::MetricsExport(const std::string& target, Metadata labels, Collect collect,
                             const Observer& observer)
    : labels_(std::move(labels)),
      target_(with_context("the metrics", [&] { return Target::shared(target, observer); })) {
  target_->add(labels_, std::move(collect));
  target_->refresh();
  observer.note("metrics are at " + target_->describe());
}

MetricsExport::~MetricsExport() {
  if (fork_.in_child()) {
    leak(std::move(target_));
  } else {
    target_->remove(labels_);
  }
}

}  // namespace pulse
