#pragma once

#include "monitor/publisher_metrics.h"
#include "publish/ranks.h"
#include "stream/retrying_store.h"

namespace pulse {

// What the parts of one publisher share. Publisher::Impl owns all that this refers to.
struct PublisherContext {
  const Stream& direct;    // For work that may fail, since it is optional or will be done again.
  const Stream& retrying;  // The same stream through `store`, which waits out outages.
  RetryingStore& store;
  const PublisherOptions& options;
  const Ranks& ranks;
  PublisherMetrics& metrics;
  Cancel stop;  // Cancelled when the publisher closes, to end all work in the background.

  [[nodiscard]] const StreamAccess& access() const { return direct.access(); }
};

}  // namespace pulse
