#pragma once

#include "pulse/subscriber.h"

// Keeps a folder at the newest version of a stream, unattended.
namespace pulse {

// A version that is in the folder, and for which the command, if there is one, has succeeded.
struct Delivery {
  Arrival arrival;
  Seconds command{};  // The run that succeeded.
};

// One JSON object in ASCII, with no line break: version, step, bytes, share changed, the seconds of
// each phase, lag and route.
std::string json_line(const Delivery& delivery);

struct DeliveryOptions {
  ReaderOptions reader;
  Selector selector;
  // Run by /bin/sh after each version, the one found at the start included, with PULSE_VERSION,
  // PULSE_STEP, PULSE_PATH, PULSE_DIGEST and PULSE_STREAM_ID set. The folder holds still until it
  // exits. Its output goes to standard error.
  std::string command;
  std::optional<Seconds> command_timeout;
  // JSON for a readiness probe, replaced by a rename at each change and every second. It must be
  // outside the folder.
  std::filesystem::path status_file;
};

struct FollowOptions {
  Seconds poll{0.25};
  Seconds longest_backoff{30};
  std::optional<uint64_t> until;  // Return once this version or a later one is delivered.
  std::function<void(const Delivery&)> on_delivery;  // What it throws ends the call.
};

// Pulls once and runs the command once. Throws any failure; the command's is kIo or kTimeout.
Delivery deliver(const Stream& stream, const std::filesystem::path& folder,
                 const DeliveryOptions& delivery = {}, const Cancel& cancel = {});

// Delivers versions until it is cancelled, and then returns. Versions that come faster than it can
// deliver are skipped. It waits for a stream that does not exist yet, and retries failures with
// backoff, but throws those that waiting cannot cure: kStreamReplaced, kUnsupported and
// kInvalidArgument, and until the first version is in the folder also kDenied, kUntrusted and kIo.
void follow(const Stream& stream, const std::filesystem::path& folder,
            const DeliveryOptions& delivery, const FollowOptions& options, const Cancel& cancel);

}  // namespace pulse
