#pragma once

#include "pulse/keys.h"
#include "pulse/patch.h"
#include "pulse/store.h"

// What the writers and readers of a stream share, and the commands that look after one.
namespace pulse {

struct StreamAccess;  // Private to the library, as each `Impl` is.

// Where a stream is: a location that open_store takes, or a Store of your own.
class Stream {
 public:
  // Makes no request. `transfers` is how many objects move at once.
  explicit Stream(const std::string& location, unsigned transfers = 8);
  explicit Stream(std::shared_ptr<Store> store, unsigned transfers = 8);
  explicit Stream(std::shared_ptr<const StreamAccess> access) : access_(std::move(access)) {}

  // One stream that is kept in several places, for reading. The first that works and is up to date
  // is used, and the observer hears of each switch.
  static Stream of_replicas(const std::vector<Stream>& places, const Observer& observer = {});

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] const StreamAccess& access() const { return *access_; }

 private:
  std::shared_ptr<const StreamAccess> access_;
};

using Metadata = std::map<std::string, std::string>;
using UnixTime = std::chrono::sys_time<std::chrono::milliseconds>;

// What garbage collection keeps restorable, besides pinned versions.
struct Retention {
  std::optional<uint64_t> versions = 100;  // The newest; empty keeps every version.
  uint64_t anchors = 10;
  bool operator==(const Retention&) const = default;
};

// How many of a version's weights are NaN or infinite.
struct NonFinite {
  uint64_t turned = 0;   // Those that became so in this version.
  uint64_t held = 0;     // All that it has.
  uint64_t initial = 0;  // Those that the stream has had from its start, such as masks.

  [[nodiscard]] bool has_diverged() const { return held > initial; }
  bool operator==(const NonFinite&) const = default;
};

struct VersionInfo {
  std::string stream_id;
  uint64_t version = 0;
  uint64_t step = 0;
  UnixTime time;  // Of the commit, on the writer's clock.
  std::string writer;
  Metadata metadata;
  std::string digest;
  std::string sha256;  // Of all weights; empty unless the publisher asked for it.
  std::string signer;  // The public key in hex; empty if unsigned.
  bool full = false;   // Whether it is stored as a full copy, and not as a patch.
  Codec codec = Codec::kContext;
  uint64_t bytes = 0;  // Stored for this version, without any anchor.
  ChangeCounts counts;
  Retention retention;                  // The policy of the stream, as of this version.
  std::optional<NonFinite> non_finite;  // Empty if its publisher did not count them.
  std::optional<uint64_t> reverts_to;   // The earlier version whose weights `revert` put back.
  std::string base;  // Names the stream's base model, as in hf://ORG/NAME@COMMIT. Empty if none.
  bool on_base = false;  // It is `full`, and stored as a patch on that model.
};

// Chooses a version. Set at most one field. With none set, it chooses the newest version.
struct Selector {
  std::optional<uint64_t> version;
  std::optional<uint64_t> step;  // The newest version with this label.
  std::optional<std::string> pin;
};

struct Trust {
  std::vector<PublicKey> keys;  // If any, only what one of them signed is accepted.
  std::string stream_id;        // If set, only this stream is accepted.
};

struct LogEntry {
  VersionInfo info;
  std::optional<uint64_t> anchor_bytes;  // If an anchor was recorded for it.
  std::vector<std::string> pins;         // Empty on a store that cannot list.
  bool retired = false;         // Garbage collection has removed what is needed to restore it.
  bool anchor_on_base = false;  // The anchor is a patch on the stream's base model.
};

// Calls `visit` for each version in order, or for the newest `last` of them.
void read_log(const Stream& stream, const Trust& trust, std::optional<uint64_t> last,
              const std::function<void(const LogEntry&)>& visit, const RunOptions& run = {});

struct StreamCheck {
  std::string stream_id;
  uint64_t versions = 0;
  uint64_t restored = 0;  // Versions rebuilt and found to have their digest.
  uint64_t retired = 0;   // Versions that garbage collection has removed.
  uint64_t anchors = 0;   // Full copies found good.
  uint64_t downloaded_bytes = 0;
  std::vector<std::string> problems;  // Empty if the stream is sound.
};

// Checks every manifest and rebuilds every version that should be restorable, in a temporary file.
// `seed` says where the stream's base model is, as it does for a reader.
StreamCheck verify_stream(const Stream& stream, const Trust& trust = {}, const RunOptions& run = {},
                          const std::filesystem::path& seed = {});

struct CheckpointCheck {
  CheckpointInfo info;
  std::optional<uint64_t> version;  // For a pulled folder.
};

// Reads a whole checkpoint. Throws kCorrupt if a pulled folder is not the version that it records.
CheckpointCheck verify_checkpoint(const std::filesystem::path& checkpoint,
                                  const RunOptions& run = {});

struct GcOptions {
  // Each overrides that part of the policy in the newest manifest.
  std::optional<uint64_t> keep_versions;
  bool keep_all_versions = false;
  std::optional<uint64_t> keep_anchors;
  bool dry_run = false;               // Writes nothing and verifies nothing.
  std::optional<uint64_t> keep_from;  // Also keeps this version and all later ones.
};

struct GcReport {
  Retention retention;
  uint64_t newest_version = 0;
  std::vector<uint64_t> patches;  // The versions whose patch is deleted.
  std::vector<uint64_t> anchors;  // The versions whose full copy is deleted.
  uint64_t objects = 0;           // Those of abandoned uploads too.
  uint64_t bytes = 0;
  // The patches and older anchors that they would replace are kept.
  std::vector<uint64_t> damaged_anchors;
};

// It is safe to run at the same time as publishers, readers, `pin` and other collections.
GcReport collect_garbage(const Stream& stream, const GcOptions& options = {},
                         const RunOptions& run = {});

// Keeps `version` restorable until `unpin`; throws if it no longer is. A name is 1 to 128 of
// [A-Za-z0-9._-], and does not start with a dot. Readers that trust keys accept only a signed pin.
void pin(const Stream& stream, uint64_t version, const std::string& name,
         const std::optional<SigningKey>& key = {}, const Cancel& cancel = {});
// As `pin`, but a name that is in use moves in one step. Returns the version that it named before.
std::optional<uint64_t> move_pin(const Stream& stream, uint64_t version, const std::string& name,
                                 const std::optional<SigningKey>& key = {},
                                 const Cancel& cancel = {});
void unpin(const Stream& stream, const std::string& name, const Cancel& cancel = {});

}  // namespace pulse
