#pragma once

#include <atomic>
#include <map>
#include <set>

#include "base/pool.h"
#include "patch/replay.h"
#include "stream/objects.h"
#include "stream/spool.h"

namespace pulse {

// The stored data of one version: its patch, or a full copy. A route is a list of these.
struct VersionPayload {
  uint64_t version = 0;
  bool is_anchor = false;
  Payload data;
  std::optional<State> base;
  State target;

  static VersionPayload of_version(const Manifest& manifest);
  static VersionPayload of_anchor(const Manifest& manifest, Payload data);
};

// Fetches their indexes in parallel. A failure is a LinkError, which says whose it was.
std::vector<std::shared_ptr<const PatchIndex>> fetch_indexes(
    const StreamAccess& access, std::span<const VersionPayload> payloads, const Cancel& cancel);

// Objects that have been fetched and checked. A reader that keeps them from a failed
// download to the next does not fetch them again. Threads share one.
class FetchedObjects {
 public:
  using Id = std::pair<std::string, Hash>;  // The key, and the hash that it was checked against.

  FetchedObjects(const Stream& stream, fs::path spool)
      : spool_(std::move(spool), stream.access().spool_memory) {}

  [[nodiscard]] std::optional<Spool::Item> find(const Id& id);
  Spool::Item put(const Id& id, Bytes bytes);
  // Frees all other objects. Nobody may still be reading one of those.
  void keep_only(const std::set<Id>& wanted);
  [[nodiscard]] const Spool& spool() const { return spool_; }

 private:
  Spool spool_;
  std::mutex mutex_;
  std::map<Id, Spool::Item> items_;
};

struct DownloadOptions {
  fs::path spool;
  // If set, a full copy's objects are kept here until `discard_cache`, so that a later try resumes.
  fs::path cache;
  bool on_demand = false;  // Fetch only the objects that are read.
  Observer observer;
  // If set, it takes the place of `spool`. One download at a time may use it.
  std::shared_ptr<FetchedObjects> fetched;
  // The replay gets it, and objects that hold none of its tensors are not fetched.
  SubsetPtr subset;
  BaseTensorsPtr base_model;  // For a route that starts with a patch on it.
};

void discard_cache(const fs::path& cache);

// A route's objects, arriving in the background in the order in which a replay reads them.
class Download {
 public:
  // Returns once the indexes are read. `start` is the layout before the first patch, and `base` has
  // its weights, as Replay takes them. A fault in one patch is thrown as a LinkError, here or by
  // the replay.
  Download(Stream stream, std::vector<VersionPayload> payloads, const LayoutPtr& start,
           const Weights* base, DownloadOptions options, const Cancel& cancel);
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;
  ~Download();

  [[nodiscard]] const Replay& replay() const { return *replay_; }
  // Returns once every wanted object has arrived and passed its hash check.
  void wait();
  // Decodes it all and keeps nothing. Throws kCorrupt unless the weights have this digest.
  void check_decodes_to(const Hash& digest, const RunOptions& run) const;

  [[nodiscard]] uint64_t bytes() const { return fetched_; }
  [[nodiscard]] std::chrono::steady_clock::time_point last_arrival() const { return last_arrival_; }

 private:
  struct Object {
    size_t link = 0;
    std::string key;
    Payload::Object expected;
    fs::path cached;          // Empty if it goes to the spool.
    double first_needed = 0;  // How far through the weights a replay first needs it, from 0 to 1.
    bool wanted = true;
    std::optional<Task> task;
    Spool::Item item;

    [[nodiscard]] FetchedObjects::Id id() const { return {key, expected.hash}; }
  };

  PartReader add_objects(size_t link, const VersionPayload& payload, const PatchIndex& index);
  void skip_unwanted(size_t first, const Link& link);
  void prune_cache() const;
  void prune_fetched() const;
  Task start(Object& object);
  void fetch(Object& object);

  Stream stream_;
  DownloadOptions options_;
  Cancel stop_;
  std::mutex mutex_;
  std::deque<Object> objects_;
  uint64_t total_ = 0;
  std::atomic<uint64_t> arrived_ = 0;
  std::atomic<uint64_t> fetched_ = 0;
  std::atomic<std::chrono::steady_clock::time_point> last_arrival_;
  std::optional<Replay> replay_;
  Pool pool_;
};

}  // namespace pulse
