#pragma once

#include "base/file.h"
#include "pulse/subscriber.h"

// This folder lets the ranks of inference engines on one host share one download, one decode and at
// most one mirror. A process of its own, the host's service, follows the stream. Each rank tells it
// which slices of which tensors it holds, and gets only their changes.
//
//   service.h, shared_version.h  The service: its connections, and the version that they share
//   client.h, slice_update.h     A rank's side: asking for a version, and writing it
//   packed_changes.h             The form in which the service keeps a version's changes
//   slice.h                      Slices, their changes and their CRCs
//   connection.h, messages.h     What passes between the two
namespace pulse::host {

struct ServiceOptions {
  SubscriberOptions subscriber;
  // How long a mirror in memory outlives the last rank, so that an engine can restart.
  Seconds linger{600};
  Seconds lease{30};  // How long a staged version waits for a rank to load it.
};

// Serves the ranks that connect to a listening Unix socket. It returns when `cancel` says so, or
// when the last rank has gone and any linger has passed. At least one rank must connect.
void serve(const File& listener, const Stream& stream, const ServiceOptions& options,
           const Cancel& cancel = {});

}  // namespace pulse::host
