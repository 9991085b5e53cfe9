#include "stream/failover_store.h"

#include <algorithm>

#include "base/per_process.h"
#include "stream/place_health.h"
#include "stream/replica_record.h"

namespace pulse {
namespace {

// What earlier replies have shown. Threads share one.
class ReplyMemory {
 public:
  // A reader asks again for an object that failed its hash. Returns how often it has.
  size_t count_retry(const std::string& key) {
    constexpr size_t kMostKeys = 1024;
    const std::lock_guard lock(mutex_);
    if (retries_.size() == kMostKeys) retries_.clear();
    return ++retries_[key];
  }

  // Whether `key` is a manifest that must exist, since it or a later one has been read.
  bool must_exist(const std::string& key) {
    const std::lock_guard lock(mutex_);
    return key.starts_with(keys::kManifests) && key <= newest_manifest_;
  }

  // Returns what the reader should get. A place that is behind must not move a pin back, so an
  // older pin gives way to the one that another place has shown.
  Bytes take(const std::string& key, Bytes reply, size_t place) {
    const std::lock_guard lock(mutex_);
    if (key.starts_with(keys::kManifests)) newest_manifest_ = std::max(newest_manifest_, key);
    if (!key.starts_with(keys::kPins)) return reply;
    const VersionRecord pin = VersionRecord::decode(reply, VersionRecord::Kind::kPin);
    const auto seen = pins_.find(key);
    if (seen != pins_.end() && seen->second.place != place &&
        is_later_pin(seen->second.record, pin))
      return seen->second.bytes;
    pins_.insert_or_assign(key, SeenPin{pin, reply, place});
    return reply;
  }

 private:
  struct SeenPin {
    VersionRecord record;
    Bytes bytes;
    size_t place;
  };

  std::mutex mutex_;
  std::map<std::string, size_t> retries_;
  std::string newest_manifest_;
  std::map<std::string, SeenPin> pins_;
};

class FailoverStore final : public Store {
 public:
  FailoverStore(std::vector<Stream> places, Observer observer)
      : places_(std::move(places)), observer_(std::move(observer)) {}

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel& cancel) override {
    const bool is_record = key.starts_with(keys::kManifests) || key.starts_with(keys::kAnchors) ||
                           key.starts_with(keys::kPins);
    std::optional<Bytes> found;
    const size_t skipped = is_object(key) && options.fresh ? memory_.get().count_retry(key) : 0;
    const auto request = [&](Store& store, size_t place) {
      std::optional<Bytes> reply = store.get(key, options, cancel);
      if (!reply) return false;
      found = std::move(reply);
      if (!is_record) return true;
      verify_record(*found);
      found = memory_.get().take(key, *found, place);
      return true;
    };
    try {
      ask_in_turn(key, skipped, cancel, request);
    } catch (const Error& error) {
      // No place has a sound record, so the reader gets a damaged one, as from a single store.
      if (!found || !is_unusable(error)) throw;
    }
    return found;
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel& cancel) override {
    std::optional<uint64_t> bytes;
    ask_in_turn(key, 0, cancel, [&](Store& store, size_t /*place*/) {
      return (bytes = store.size(key, cancel)).has_value();
    });
    return bytes;
  }

  std::vector<StoredObject> list(const std::string& prefix, const Cancel& cancel) override {
    std::vector<StoredObject> objects;
    ask_in_turn({}, 0, cancel, [&](Store& store, size_t /*place*/) {
      objects = store.list(prefix, cancel);
      return true;
    });
    return objects;
  }

  bool create(const std::string& /*key*/, ByteView /*body*/, const Cancel& /*cancel*/) override {
    refuse();
  }
  void put(const std::string& /*key*/, ByteView /*body*/, bool /*best_effort*/,
           const Cancel& /*cancel*/) override {
    refuse();
  }
  void remove(const std::string& /*key*/, const Cancel& /*cancel*/) override { refuse(); }

  [[nodiscard]] bool writable() const override { return false; }
  [[nodiscard]] std::string describe() const override {
    std::string text;
    for (const Stream& place : places_) text += (text.empty() ? "" : " or ") + place.describe();
    return text;
  }

 private:
  using Health = PlaceHealth::Health;
  // Returns false if the key is absent.
  using Request = std::function<bool(Store&, size_t place)>;

  // An object is the same wherever it is, so even a stale place will do for one.
  static bool is_object(const std::string& key) {
    return key.starts_with(keys::kData) || key.starts_with(keys::kCrcLists) ||
           (key.starts_with("base/") && !key.ends_with(".json"));
  }

  [[noreturn]] static void refuse() {
    fail(Code::kDenied, "a list of replicas can only be read; write to the original");
  }

  // Returns once a place has the key, or once its absence is certain. The `skipped` best places are
  // asked last.
  void ask_in_turn(const std::string& key, size_t skipped, const Cancel& cancel,
                   const Request& request) {
    PlaceHealth& health = health_.get();
    health.watch(places_);
    std::vector<size_t> order = health.ranked(is_object(key), cancel, observer_);
    std::rotate(order.begin(), order.begin() + static_cast<ptrdiff_t>(skipped % order.size()),
                order.end());

    const bool is_expected = is_object(key) || memory_.get().must_exist(key);
    std::vector<Error> failures;
    std::optional<size_t> lacks_it;  // The best place that works, if the key is absent there.
    const auto finds = [&](size_t place) {
      try {
        // The old stream's records in another place would hide that this one has replaced it.
        if (lacks_it && !is_object(key) && health.differ(place, *lacks_it, cancel)) return false;
        bool found = false;
        health.ask(place, cancel, [&](Store& store) { found = request(store, place); });
        if (found && lacks_it && key.starts_with(keys::kManifests))
          health.note_lacking(*lacks_it, key);
        if (!found && !lacks_it && health.of(place, cancel) <= Health::kStale) lacks_it = place;
        return found;
      } catch (const Error& error) {
        cancel.check();
        failures.push_back(error);
        return false;
      }
    };
    std::vector<size_t> down;
    for (const size_t place : order) {
      if (health.of(place, cancel) == Health::kDown) {
        down.push_back(place);
      } else if (finds(place) || (lacks_it && !is_expected && !has_damage(failures))) {
        return;
      }
    }
    for (const size_t place : down) {
      if (!lacks_it && !has_damage(failures) && finds(place)) return;
    }
    if (has_damage(failures)) throw Error(*std::ranges::find_if(failures, is_unusable));
    if (!lacks_it && !failures.empty()) fail_everywhere(failures);
  }

  static bool has_damage(const std::vector<Error>& failures) {
    return std::ranges::any_of(failures, is_unusable);
  }

  [[noreturn]] static void fail_everywhere(const std::vector<Error>& failures) {
    Code code = failures[0].code();
    std::string causes;
    for (const Error& failure : failures) {
      if (failure.code() == Code::kUnavailable) code = failure.code();
      causes += fmt::format("{}{}", causes.empty() ? "" : "; ", failure.what());
    }
    throw Error(code, causes);
  }

  std::vector<Stream> places_;
  Observer observer_;
  PerProcess<ReplyMemory> memory_;
  PerProcess<PlaceHealth> health_;
};

}  // namespace

std::shared_ptr<Store> open_failover_store(std::vector<Stream> places, Observer observer) {
  return std::make_shared<FailoverStore>(std::move(places), std::move(observer));
}

}  // namespace pulse
