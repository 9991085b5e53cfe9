#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pulse/cancel.h"

namespace pulse {

// The outcome of one check of a store.
struct Finding {
  enum class Status { kOk, kWarning, kFailed };

  // A stable name: "read", "write", "list", "delete", "conditional_writes", "latency", "upload",
  // "download", "clock", "public_read", "cdn" or "conformance".
  std::string check;
  Status status = Status::kOk;
  std::string detail;                         // What was seen, measured figures included.
  std::string remedy;                         // What to change. Empty if the status is kOk.
  std::optional<double> megabits_per_second;  // For "upload" and "download".
  std::optional<Seconds> latency;             // For "latency": the median time of a small read.
};

// "ok", "warning" or "failed".
std::string_view status_name(Finding::Status status);

struct DoctorOptions {
  // The http(s) address at which workers read the same location, such as a CDN's.
  std::optional<std::string> public_url;
  bool conformance = false;  // Also run check_store.
  Cancel cancel;
};

// Checks whether a folder, a bucket or an http(s) address can carry a stream. Writes only
// under `doctor/`, and removes what it wrote. A fault of the store is a finding; only a malformed
// location and cancellation throw. Checks that an earlier failure rules out are left out.
std::vector<Finding> doctor(const std::string& location, const DoctorOptions& options = {});

}  // namespace pulse
