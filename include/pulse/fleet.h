#pragma once

#include "pulse/subscriber.h"

// Replicas of a stream, and the state of a stream and its followers.
namespace pulse {

struct CopyOptions {
  Trust trust;
  // The pins to carry from a source that cannot be listed. From any other, all are carried.
  std::vector<std::string> pins;
  // Make a replica of a destination that holds the stream as an original.
  bool takeover = false;
  // Read back all that the replica holds, and replace what is damaged. Without this, only what is
  // missing or has the wrong size is replaced.
  bool repair = false;
  unsigned threads = 0;
  Observer observer;
  Reporting reporting;
};

// What was done, and the version that the replica has reached.
struct CopyReport {
  VersionInfo newest;
  uint64_t versions = 0;
  uint64_t anchors = 0;
  std::vector<std::string> pins;  // Those that were set, moved or removed.
  uint64_t repaired = 0;          // Patches, anchors and manifests that were lost or damaged.
  uint64_t deleted_objects = 0;
  uint64_t bytes = 0;  // Of the objects that were copied.
  Seconds lag{};       // From the commit of `newest` to its arrival, by the two machines' clocks.
};

// Brings a replica up to date: the same id, versions, signatures and pins, less what garbage
// collection has removed from the source. Every object is checked against its hash, and a version
// appears only after its data. A call that was stopped resumes. If the source is damaged, it copies
// all that it can and then throws kCorrupt.
CopyReport copy_stream(const Stream& source, const Stream& replica, const CopyOptions& options = {},
                       const Cancel& cancel = {});

// Keeps a replica up to date until it is cancelled, and then returns. It waits for a source that
// does not exist yet, and through outages. `on_change` gets what was done since its last call.
void keep_copying(const Stream& source, const Stream& replica, const CopyOptions& options,
                  Seconds poll, const std::function<void(const CopyReport&)>& on_change,
                  const Cancel& cancel);

// What a follower last said of itself. Its times are by its own clock.
struct FollowerReport {
  struct Failure {
    std::string code;  // As `code_name` gives it.
    std::string message;
    UnixTime time;
  };

  std::string name;
  // "starting", "following", "retrying", "stopped" or "failed". A running follower whose reports
  // have ceased is "silent".
  std::string state;
  std::string stream_id;  // Empty until it has received a version.
  std::string channel;
  std::optional<uint64_t> version;  // Empty while it serves none.
  std::optional<uint64_t> step;
  // How many versions it is from the one that it should have: the newest, or its channel's.
  std::optional<uint64_t> behind;
  std::optional<Seconds> lag;  // From that version's commit until it was served.
  std::optional<Failure> last_error;
  UnixTime time;
};

struct StreamStatus {
  // kUnknown is a trainer that neither closed nor is known to be running.
  enum class Writer : uint8_t { kNone, kTrainer, kUnknown, kCopier };
  struct Storage {
    uint64_t bytes = 0;
    uint64_t objects = 0;
    uint64_t anchors = 0;
  };

  VersionInfo newest;
  Seconds age{};
  // Means over the last 20 versions. The last two leave out full copies.
  std::optional<Seconds> interval;
  std::optional<uint64_t> patch_bytes;
  std::optional<double> share_changed;
  uint64_t anchor_version = 0;  // The newest full copy.
  uint64_t anchor_bytes = 0;
  uint64_t oldest_kept = 0;        // Garbage collection has kept this version and all later ones.
  std::optional<Storage> storage;  // Empty on a store that cannot list, as `pins` is.
  std::map<std::string, uint64_t> pins;
  Writer writer = Writer::kNone;
  bool is_replica = false;
  std::optional<uint64_t> source_version;  // The newest that a replica's copier has seen.
  std::vector<FollowerReport> followers;   // By name.
};

// "none", "trainer", "unknown" or "copier".
std::string_view writer_name(StreamStatus::Writer writer);

struct StatusOptions {
  Trust trust;
  std::string reports;  // The followers' Reporting::place. By default the stream's own location.
  bool storage = true;  // It takes a listing of the whole stream.
  Observer observer;
};

// Throws kNotFound if there is no stream.
StreamStatus read_status(const Stream& stream, const StatusOptions& options = {},
                         const Cancel& cancel = {});

// The paths of the streams at any depth under a folder or a bucket's prefix, relative to it. Empty
// if the store cannot list.
std::vector<std::string> find_streams(const Stream& prefix, const Cancel& cancel = {});

}  // namespace pulse
