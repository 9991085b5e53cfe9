#pragma once

#include "base/fail.h"
#include "base/timer.h"
#include "pulse/stream.h"
#include "store/store.h"

namespace pulse {

// This folder reads and writes the stream: the sequence of versions in a store. records.h defines
// its records, and History reads them. Router finds the cheapest route to a version, and Download
// fetches it. Watcher polls for new versions. outage.h has the rules for a store that fails, and
// upkeep/ has garbage collection, pins and the log.

// A store, and the settings for using it. Tests make their own.
struct StreamAccess {
  std::shared_ptr<Store> store;
  unsigned transfers = 8;
  // An object is closed by the first group that brings it to this size.
  uint64_t object_bytes = 8 * kMiB;
  uint64_t spool_memory = 32 * kMiB;
  // The waits before each new try of a read that came back absent or damaged.
  std::vector<Seconds> retry_delays{Seconds(0.1), Seconds(0.3), Seconds(0.9)};
  // For simulations: a background job runs only when it is waited for, on the thread that waits.
  bool deferred = false;
  std::shared_ptr<Timer> timer = steady_timer();
  // Opens the store with this name in the same folder or prefix, where a fork looks for its
  // parent. It is empty if the stream's location has no neighbours.
  std::function<std::shared_ptr<Store>(const std::string& name)> open_neighbour;
  std::vector<Stream> replicas;  // The places that `store` reads from, if there are several.

  [[nodiscard]] unsigned workers(unsigned wanted) const { return deferred ? 0 : wanted; }
};

// Whether `location` names a stream, and not a checkpoint.
bool is_stream(const std::string& location);

// Whether the stream is read from `place`, which is a folder or what Stream::describe gave.
bool is_place_of(const Stream& stream, const std::string& place);

// The same stream, reached through another store.
Stream with_store(const Stream& stream, std::shared_ptr<Store> store);

// The keys of a stream's records and objects in its store.
namespace keys {

constexpr std::string_view kManifests = "versions/";
constexpr std::string_view kAnchors = "anchors/";
constexpr std::string_view kData = "data/";
constexpr std::string_view kCrcLists = "crcs/";
constexpr std::string_view kPins = "pins/";
constexpr std::string_view kAnnouncements = "gc/";
constexpr const char* kLatest = "latest";
constexpr const char* kFloor = "floor";
constexpr const char* kReplica = "replica";
constexpr const char* kLease = "lease/holder";
constexpr std::string_view kAnchorSuffix = "-anchor";

std::string manifest(uint64_t version);
std::string anchor(uint64_t version);
// Whether users may give this name to a pin or a follower.
bool is_name(std::string_view name);
// These two throw kInvalidArgument if not.
void check_name(const std::string& name, std::string_view subject);
std::string pin(const std::string& name);
std::string object(const std::string& folder, const std::string& name);
std::string index_name(size_t piece);
// `folder` is that of the version's patch.
std::string crc_list(const std::string& folder);
// A folder name for one attempt to upload a version. No other attempt gets the same name.
std::string new_folder(uint64_t version, const std::string& writer);
// The version that a folder's or a record's name starts with.
std::optional<uint64_t> version_in(std::string_view name);

}  // namespace keys

constexpr uint64_t kMaxVersion = 999'999'999'999;

// Whether an error means that something in the store is missing or damaged, or was read wrongly.
bool is_damage(const Error& error);

// Calls `read(fresh)` until it finds no damage, or the tries run out. `fresh` is true from the
// second try on, and asks to bypass caches.
template <typename Read>
auto with_retries(const StreamAccess& access, const Cancel& cancel, const Read& read) {
  for (size_t tries = 0;; ++tries) {
    try {
      return read(tries > 0);
    } catch (const Error& error) {
      if (!is_damage(error) || tries == access.retry_delays.size()) throw;
    }
    cancel.sleep(access.retry_delays[tries]);
  }
}

// Reads `latest` or `floor`, each of which holds one version number. Empty if it is absent or
// unreadable.
std::optional<uint64_t> read_number(Store& store, const std::string& key, const Cancel& cancel);
Bytes number_bytes(uint64_t number);

// Throws kDenied for a store that can only be read.
void require_writable(const Store& store, std::string_view action);

}  // namespace pulse
