#pragma once

#include <set>

#include "checkpoint/checkpoint.h"
#include "hub/hub_model.h"
#include "pulse/patch.h"
#include "store/http/file_fetcher.h"

namespace pulse {

// The Hub and the cache that this process's settings name. They are the variables that Hugging
// Face's libraries read: HF_ENDPOINT, HF_HOME, HF_HUB_CACHE, HF_TOKEN and HF_HUB_OFFLINE.
class Hub {
 public:
  // Makes no request.
  explicit Hub(Environment environment = Environment::of_process());

  // The model at a commit. A branch or a tag means what it means in the cache, if that has the
  // weights, since those are the ones that a trainer on this machine has loaded.
  HubModel at_commit(const HubModel& model, const Cancel& cancel);
  // The model's weights, downloaded unless the cache has them. `model` is at a commit, here and
  // below.
  std::unique_ptr<Checkpoint> open(const HubModel& model, const RunOptions& run);

  // Where the cache has, or will have, the model's files.
  [[nodiscard]] fs::path snapshot(const HubModel& model) const;
  // The cache's folders for the repository's other commits, which often have the same weights.
  [[nodiscard]] std::vector<fs::path> other_snapshots(const HubModel& model) const;
  // Makes sure that the snapshot has these files, with the SHA-256 that the Hub lists for them.
  void download(const HubModel& model, const std::set<std::string>& files, const RunOptions& run);
  [[nodiscard]] uint64_t downloaded_bytes() const { return downloaded_; }

 private:
  struct ListedFile {
    uint64_t bytes = 0;
    std::string blob;            // Its name in the cache.
    std::optional<Hash> sha256;  // The Hub lists none for a file that is not in Git LFS.
  };
  using Listing = std::map<std::string, ListedFile>;

  [[nodiscard]] fs::path repository_folder(const HubModel& model) const;
  [[nodiscard]] std::unique_ptr<Checkpoint> open_cached(const HubModel& model) const;
  [[nodiscard]] std::string url(const std::string& path) const;
  FileFetcher& fetcher();
  Bytes ask(const HubModel& model, std::string_view question, const Cancel& cancel);
  Listing list_weights(const HubModel& model, const Cancel& cancel);
  void fetch_blob(const HubModel& model, const std::string& name, const ListedFile& file,
                  const Cancel& cancel, const std::function<void(uint64_t)>& on_bytes);

  Environment environment_;
  fs::path home_;
  fs::path cache_;
  std::optional<FileFetcher> fetcher_;
  std::atomic<uint64_t> downloaded_ = 0;
};

}  // namespace pulse
