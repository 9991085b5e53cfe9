#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "pulse/keys.h"
#include "pulse/observer.h"

namespace pulse::sites {

using KeySource = std::function<std::vector<PublicKey>()>;

// Reads each path, which is a file of public keys or a folder of `.pub` files.
KeySource keys_in(std::vector<std::filesystem::path> paths);

// A site's own key, and those that it trusts, in hex. Threads may share it.
class TrustedKeys {
 public:
  // Throws what `source` throws.
  TrustedKeys(KeySource source, const PublicKey& own);

  // Reads the source again, so that sites can be added to a run. If that fails, the keys stay.
  void refresh(const Observer& observer);

  [[nodiscard]] const std::string& own() const { return own_; }
  [[nodiscard]] bool has(const std::string& key) const;
  [[nodiscard]] std::set<std::string> all() const;

 private:
  void read();

  KeySource source_;
  std::string own_;
  mutable std::mutex mutex_;
  std::set<std::string> keys_;
};

}  // namespace pulse::sites
