#pragma once

#include "fleet/replica.h"

namespace pulse {

// Sets, moves and removes a replica's pins as the source does. Pins that were made in the replica
// itself stay. Threads may share one.
class PinCopier {
 public:
  // The pins that could not be carried yet.
  struct Waiting {
    bool for_versions = false;
    std::set<uint64_t> for_data;  // Pinned versions that the replica cannot restore.
  };

  explicit PinCopier(Replica& replica) : replica_(replica) {}

  // The replica must have a version.
  Waiting carry(const Cancel& cancel);
  // Whether the last call left a pin without its data.
  [[nodiscard]] bool lacks_data() const { return lacks_data_; }

 private:
  std::set<std::string> source_names(const Cancel& cancel);
  void set(const std::string& name, const StoredRecord& pin, const Cancel& cancel,
           Waiting& waiting);
  void remove(const std::string& name, const Cancel& cancel);

  Replica& replica_;
  std::mutex mutex_;
  std::map<std::string, Bytes> settled_;  // The source's pins that need nothing more.
  bool can_list_ = true;
  std::atomic<bool> lacks_data_ = false;
};

}  // namespace pulse
