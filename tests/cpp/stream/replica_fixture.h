#pragma once

#include "fixture.h"
#include "pulse/fleet.h"

namespace pulse::testing {

// A stream in memory, and a place for its replica. Their time passes only by `wait`.
class ReplicaTest : public StreamTest {
 protected:
  class StillTimer final : public Timer {
   public:
    [[nodiscard]] Seconds now() const override { return time; }
    void sleep(Seconds /*duration*/, const Cancel& /*cancel*/) override {}
    std::shared_ptr<void> repeat(Seconds, std::function<void(const Cancel&)>) override {
      return {};
    }

    Seconds time{};
  };

  CopyReport copy(const CopyOptions& options = {}) {
    return copy_stream(origin_, replica_, options);
  }
  void wait(Seconds duration) { timer_->time += duration; }

  // Copies, unless the copy gets as far as its write with this number.
  bool is_killed_at_write(unsigned number) {
    replica_store_->set_hook(
        [number, writes = std::make_shared<unsigned>()](std::string_view verb, const std::string&) {
          const bool is_write = verb == "create" || verb == "put" || verb == "remove";
          if (is_write && (*writes)++ >= number) fail(Code::kCancelled, "killed");
        });
    const bool was_killed = fails([&] { copy(); }, Code::kCancelled, "killed");
    replica_store_->set_hook({});
    return was_killed;
  }

  Model from_replica(const Selector& selector = {}, const Trust& trust = {}) {
    Subscriber subscriber(replica_, {{trust}});
    return contents(subscriber.stage(selector, kNoWait).value());
  }

  // The hash of each object that a replica must have.
  static std::map<std::string, std::string> objects_in(MemoryStore& store) {
    std::map<std::string, std::string> hashes;
    for (const auto& [key, bytes] : store.edit([](auto& objects) { return objects; })) {
      if (key != keys::kLease && key != keys::kReplica && key != "probe")
        hashes[key] = to_hex(sha256(bytes)).substr(0, 8);
    }
    return hashes;
  }

  std::shared_ptr<StillTimer> timer_ = std::make_shared<StillTimer>();
  std::shared_ptr<MemoryStore> replica_store_ = std::make_shared<MemoryStore>("replica");
  Stream origin_ = stream_on(store_, true, timer_);
  Stream replica_ = stream_on(replica_store_, true, timer_);
};

}  // namespace pulse::testing
