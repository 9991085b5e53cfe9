#pragma once

#include <mutex>

#include "monitor/metrics.h"

namespace pulse {

// Keeps a publisher's figures, and exports them. Any thread may call it.
class PublisherMetrics {
 public:
  // With no `target` nothing is exported. `store_failures` is called from other threads.
  PublisherMetrics(const Stream& stream, const std::string& target,
                   std::function<uint64_t()> store_failures, const Observer& observer);

  void skipped();
  // A version was read. `committed` or `dropped` follows.
  void encoded(Seconds duration);
  void committed(const VersionInfo& version, Seconds upload);
  void dropped();
  void anchored(uint64_t version, uint64_t bytes);
  // Frees the address, or writes the file a last time.
  void close() { export_.reset(); }

 private:
  void collect(Metrics& out);

  std::function<uint64_t()> store_failures_;
  std::mutex mutex_;
  std::optional<VersionInfo> newest_;
  std::optional<uint64_t> newest_anchor_;
  uint64_t skipped_ = 0;
  uint64_t dropped_ = 0;
  uint64_t uploaded_bytes_ = 0;
  Durations encodings_;
  Durations uploads_;
  std::optional<MetricsExport> export_;
};

}  // namespace pulse
