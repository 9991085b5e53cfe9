#include "monitor/publisher_metrics.h"

namespace pulse {

PublisherMetrics::PublisherMetrics(const Stream& stream, const std::string& target,
                                   std::function<uint64_t()> store_failures,
                                   const Observer& observer)
    : store_failures_(std::move(store_failures)) {
  if (target.empty()) return;
  export_.emplace(
      target, Metadata{{"stream", stream.describe()}}, [this](Metrics& out) { collect(out); },
      observer);
}

void PublisherMetrics::skipped() {
  const std::lock_guard lock(mutex_);
  ++skipped_;
}

void PublisherMetrics::encoded(Seconds duration) {
  const std::lock_guard lock(mutex_);
  encodings_.add(duration);
}

void PublisherMetrics::committed(const VersionInfo& version, Seconds upload) {
  const std::lock_guard lock(mutex_);
  newest_ = version;
  if (version.full) newest_anchor_ = version.version;
  uploaded_bytes_ += version.bytes;
  uploads_.add(upload);
}

void PublisherMetrics::dropped() {
  const std::lock_guard lock(mutex_);
  ++dropped_;
}

void PublisherMetrics::anchored(uint64_t version, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  newest_anchor_ = std::max(newest_anchor_.value_or(0), version);
  uploaded_bytes_ += bytes;
}

void PublisherMetrics::collect(Metrics& out) {
  const std::string name = "pulse_publisher_";
  out.counter(name + "store_failures_total", "Requests that failed and were tried again.",
              store_failures_());
  const std::lock_guard lock(mutex_);
  if (newest_) {
    out.gauge(name + "version", "The newest version that was committed.", newest_->version);
    out.gauge(name + "step", "The trainer's step for that version.", newest_->step);
    out.timestamp(name + "version_timestamp_seconds", "When that version was committed.",
                  newest_->time);
    out.gauge(name + "version_bytes", "The size of that version in the store.", newest_->bytes);
    out.gauge(name + "dense_bytes", "The size of its weights.", newest_->counts.dense_bytes);
    out.gauge(name + "changed_ratio", "The share of its weights that changed.",
              newest_->counts.share_changed());
    if (const auto& count = newest_->non_finite) {
      out.gauge(name + "non_finite_weights", "Its weights that training has made NaN or infinite.",
                count->held - std::min(count->held, count->initial));
    }
  }
  out.gauge(name + "anchor_version", "The newest full copy that was stored.", newest_anchor_);
  out.gauge(name + "pending_versions", "Versions that wait for the store.",
            encodings_.count - uploads_.count - dropped_);
  out.counter(name + "versions_total", "Versions that were committed.", uploads_.count);
  out.counter(name + "dropped_versions_total", "Versions that failed to commit.", dropped_);
  out.counter(name + "skipped_steps_total", "Steps skipped since the store was behind.", skipped_);
  out.counter(name + "uploaded_bytes_total", "Bytes of versions and anchors.", uploaded_bytes_);
  out.summary(name + "encode_duration_seconds", "The time to read a version's weights.",
              encodings_);
  out.summary(name + "upload_duration_seconds", "The time from then to its commit.", uploads_);
}

}  // namespace pulse
