#pragma once

#include <mutex>

#include "stream/access.h"

namespace pulse::testing {

class MemoryStore final : public Store {
 public:
  // Hears of each call before it takes effect, and may block or throw. `verb` is the method's name.
  using Hook = std::function<void(std::string_view verb, const std::string& key)>;

  explicit MemoryStore(std::string name = "memory") : name_(std::move(name)) {}

  void set_hook(Hook hook) {
    const std::lock_guard lock(mutex_);
    hook_ = std::move(hook);
  }

  // Reaches the objects behind the hook's back.
  template <typename Action>
  auto edit(const Action& action) {
    const std::lock_guard lock(mutex_);
    return action(objects_);
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel&) override {
    const auto lock = enter("get", key);
    const auto found = objects_.find(key);
    if (found == objects_.end()) return std::nullopt;
    if (found->second.size() > options.max_bytes) fail(Code::kCorrupt, "{} is too large", key);
    return found->second;
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel&) override {
    const auto lock = enter("size", key);
    return objects_.contains(key) ? std::optional(objects_[key].size()) : std::nullopt;
  }

  bool create(const std::string& key, ByteView body, const Cancel&) override {
    const auto lock = enter("create", key);
    if (ignores_conditions) objects_.erase(key);
    return objects_.emplace(key, bytes_of(body)).second;
  }

  void put(const std::string& key, ByteView body, bool, const Cancel&) override {
    const auto lock = enter("put", key);
    objects_[key] = bytes_of(body);
  }

  void remove(const std::string& key, const Cancel&) override {
    const auto lock = enter("remove", key);
    objects_.erase(key);
  }

  std::vector<StoredObject> list(const std::string& prefix, const Cancel&) override {
    const auto lock = enter("list", prefix);
    std::vector<StoredObject> found;
    for (auto at = objects_.lower_bound(prefix);
         at != objects_.end() && at->first.starts_with(prefix); ++at) {
      found.push_back({at->first, at->second.size()});
    }
    return found;
  }

  [[nodiscard]] bool writable() const override { return true; }
  [[nodiscard]] std::string describe() const override { return name_; }

  std::atomic<uint64_t> requests = 0;
  bool ignores_conditions = false;

 private:
  std::unique_lock<std::mutex> enter(std::string_view verb, const std::string& key) {
    ++requests;
    std::unique_lock lock(mutex_);
    if (const Hook hook = hook_) {
      lock.unlock();
      hook(verb, key);
      lock.lock();
    }
    return lock;
  }

  std::string name_;
  std::mutex mutex_;
  Hook hook_;
  std::map<std::string, Bytes> objects_;
};

// With no pauses, and with objects and a spool so small that tiny models fill several.
inline Stream stream_on(std::shared_ptr<Store> store, bool deferred = false,
                        std::shared_ptr<Timer> timer = steady_timer()) {
  return Stream(std::make_shared<const StreamAccess>(StreamAccess{std::move(store),
                                                                  4,
                                                                  2 * kKiB,
                                                                  64 * kKiB,
                                                                  {Seconds(0), Seconds(0)},
                                                                  deferred,
                                                                  std::move(timer)}));
}

}  // namespace pulse::testing
