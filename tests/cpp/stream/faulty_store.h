#pragma once

#include "memory_store.h"
#include "scheduler.h"

namespace pulse::testing {

// The stream's store, and the weather that every process has on its way to any store.
struct Network {
  // Each is a chance for one request.
  struct Weather {
    double switching = 0;
    double stalling = 0;
    double failing = 0;
    double corrupting = 0;  // A reply.
    double rotting = 0;     // What is stored.
    double crashing = 0;
    double outages = 0;  // Of the whole store, or of one process's link.
    std::optional<uint64_t>
        crash_at;  // Twice the request's number, and one more for just after it.
  };

  explicit Network(uint64_t seed) : scheduler(seed) {}

  bool fires(const char* fault, double chance) {
    const bool fired = chance > 0 && scheduler.chance(chance);
    if (fired) ++faults[fault];
    return fired;
  }

  void land_late_write() {
    const auto write =
        late_writes.begin() + static_cast<ptrdiff_t>(scheduler.below(late_writes.size()));
    (*write)();
    late_writes.erase(write);
  }

  Scheduler scheduler;
  std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();
  Weather weather;
  uint64_t requests = 0;
  std::map<const Store*, Seconds> down_until;
  uint64_t late_writes_made = 0;
  bool lease_came_late = false;
  std::vector<std::function<void()>> late_writes;
  std::map<std::string, uint64_t> faults;
};

// One process's connection. Once the process has crashed, nothing that it does reaches the store.
class FaultyStore final : public Store {
 public:
  // The connections of one job share `crashed`. Without `store`, it leads to the network's.
  explicit FaultyStore(Network& network, std::shared_ptr<bool> crashed = std::make_shared<bool>(),
                       const std::shared_ptr<MemoryStore>& store = nullptr)
      : network_(network), store_(store ? *store : *network.store), crashed_(std::move(crashed)) {}

  // The longest that this process has gone without writing the lease, since it first did.
  [[nodiscard]] Seconds longest_lease_gap() const {
    return lease_written_ ? std::max(lease_gap_, network_.scheduler.now() - *lease_written_)
                          : Seconds(0);
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel&) override {
    std::optional<Bytes> bytes;
    request([&] { bytes = store_.get(key, options, {}); });
    if (!bytes || !network_.fires("corrupt reply", network_.weather.corrupting)) return bytes;
    if (!options.fresh && network_.scheduler.chance(0.3)) return std::nullopt;
    return spoiled(*bytes);
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel&) override {
    std::optional<uint64_t> bytes;
    request([&] { bytes = store_.size(key, {}); });
    return bytes;
  }

  bool create(const std::string& key, ByteView body, const Cancel&) override {
    const bool rots = (key.starts_with(keys::kData) || key.starts_with(keys::kCrcLists)) &&
                      network_.fires("rot", network_.weather.rotting);
    const auto created = std::make_shared<bool>();
    write(
        [&store = store_, key, created, stored = rots ? spoiled(bytes_of(body)) : bytes_of(body)] {
          *created = store.create(key, stored, {});
        });
    // The client's own retry may meet its first try.
    return *created && !network_.fires("retry met itself", network_.weather.failing);
  }

  void put(const std::string& key, ByteView body, bool best_effort, const Cancel&) override {
    const bool is_lease = key == keys::kLease;
    const uint64_t late_writes = network_.late_writes_made;
    try {
      write([&store = store_, key, stored = bytes_of(body)] { store.put(key, stored, false, {}); });
      if (!is_lease) return;
      lease_gap_ = longest_lease_gap();
      lease_written_ = network_.scheduler.now();
    } catch (const Error&) {
      if (is_lease && network_.late_writes_made != late_writes) network_.lease_came_late = true;
      if (!best_effort) throw;
    }
  }

  void remove(const std::string& key, const Cancel&) override {
    write([&store = store_, key] { store.remove(key, {}); });
  }

  std::vector<StoredObject> list(const std::string& prefix, const Cancel&) override {
    std::vector<StoredObject> objects;
    request([&] { objects = store_.list(prefix, {}); });
    return objects;
  }

  [[nodiscard]] bool writable() const override { return true; }
  [[nodiscard]] std::string describe() const override { return "simulated " + store_.describe(); }

 private:
  Bytes spoiled(Bytes bytes) {
    const size_t at = network_.scheduler.below(bytes.size());
    bytes[at] ^= 1 << at % 8;
    if (at > 0 && network_.scheduler.chance(0.3)) bytes.resize(at);
    return bytes;
  }

  void maybe_crash(uint64_t moment) {
    const Network::Weather& weather = network_.weather;
    *crashed_ =
        *crashed_ || network_.fires("crash", weather.crash_at == moment ? 1 : weather.crashing);
    if (*crashed_) fail(Code::kCancelled, "the process has crashed");
  }

  void maybe_cut_off() {
    Scheduler& scheduler = network_.scheduler;
    Seconds& down_until = network_.down_until[&store_];
    if (network_.fires("outage", network_.weather.outages)) {
      // Some outlast the lease, and a few the patience of `close`.
      const Seconds length(1 + scheduler.below(scheduler.chance(0.05) ? 600 : 60));
      (scheduler.chance(0.5) ? down_until : cut_until_) = scheduler.now() + length;
    }
    if (network_.weather.outages > 0 && scheduler.now() < std::max(down_until, cut_until_))
      fail(Code::kUnavailable, "no route");
  }

  void request(const std::function<void()>& effect, bool may_land_late = false) {
    if (*crashed_) maybe_crash(0);
    Scheduler& scheduler = network_.scheduler;
    if (scheduler.chance(network_.weather.switching)) scheduler.yield();
    for (uint64_t turns = network_.fires("stall", network_.weather.stalling) ? scheduler.below(40)
                                                                             : 0;
         turns > 0; --turns) {
      scheduler.yield();
    }
    if (!network_.late_writes.empty() && scheduler.chance(0.03)) network_.land_late_write();
    const uint64_t number = network_.requests++;
    maybe_crash(2 * number);
    maybe_cut_off();
    if (network_.fires("failure", network_.weather.failing)) fail(Code::kUnavailable, "failed");
    if (may_land_late && network_.fires("late write", network_.weather.failing)) {
      network_.late_writes.push_back(effect);
      ++network_.late_writes_made;
      fail(Code::kUnavailable, "timed out");
    }
    effect();
    maybe_crash(2 * number + 1);
    if (network_.fires("lost reply", network_.weather.failing)) fail(Code::kUnavailable, "reset");
  }

  void write(const std::function<void()>& effect) { request(effect, true); }

  Network& network_;
  MemoryStore& store_;
  std::shared_ptr<bool> crashed_;
  Seconds cut_until_{};
  std::optional<Seconds> lease_written_;
  Seconds lease_gap_{};
};

}  // namespace pulse::testing
