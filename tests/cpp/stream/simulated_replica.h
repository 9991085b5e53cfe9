#pragma once

#include "pulse/fleet.h"
#include "simulated_job.h"
#include "stream/history.h"

namespace pulse::testing {

// The version of each pin in a store, read behind the simulation's back.
inline std::map<std::string, uint64_t> pins_in(MemoryStore& store) {
  std::map<std::string, uint64_t> pins;
  for (const StoredObject& object : store.list(std::string(keys::kPins), {})) {
    const VersionRecord pin =
        VersionRecord::decode(store.get(object.key, {kMiB}, {}).value(), VersionRecord::Kind::kPin);
    pins[pin.name] = pin.version;
  }
  return pins;
}

// A replica of the simulated stream, in a second store with the same weather.
class SimulatedReplica {
 public:
  // Checks that a new reader of the stream gets the published weights of the version.
  using Check = std::function<void(const Stream&, uint64_t version)>;

  SimulatedReplica(Network& network, Trust trust, Check check)
      : network_(network),
        options_{.trust = std::move(trust), .threads = 1},
        check_(std::move(check)) {}

  [[nodiscard]] const Stream& calm() const { return calm_; }

  // A reader's way to the stream: either place, or both in either order.
  Stream any_route(const std::shared_ptr<bool>& crashed) {
    std::vector<Stream> places{link(store_, crashed), link(network_.store, crashed)};
    if (network_.scheduler.chance(0.3)) std::swap(places[0], places[1]);
    if (network_.scheduler.chance(0.4)) places.pop_back();
    return Stream::of_replicas(
        places, {.on_warning = [this](const std::string&) { ++network_.faults["failover"]; }});
  }

  // One run of a copier, which may crash.
  void copy() {
    const auto crashed = std::make_shared<bool>();
    copy_stream(link(network_.store, crashed), link(store_, crashed), options_);
  }

  // However a copy has ended, all that the replica offers can be had.
  void check_what_it_shows() const {
    if (const std::optional<uint64_t> newest = History(calm_, {}, {}).newest())
      check_(calm_, *newest);
    for (const auto& pin : pins_in(*store_)) {
      if (!pin.first.starts_with('-')) check_(calm_, pin.second);
    }
  }

  // For when the weather is calm. After rot, some versions may be beyond any copy.
  void catch_up(const Stream& source, bool has_rotted) {
    options_.repair = has_rotted;
    try {
      copy_stream(source, calm_, options_);
    } catch (const Error& error) {
      EXPECT_TRUE(has_rotted && error.code() == Code::kCorrupt) << error.what();
    }
  }

  // `pins` are those that the source has for certain.
  void check_is_exact(const std::map<std::string, uint64_t>& pins) {
    for (const StoredObject& manifest : network_.store->list(std::string(keys::kManifests), {}))
      EXPECT_EQ(store_->get(manifest.key, {kMiB}, {}),
                network_.store->get(manifest.key, {kMiB}, {}));
    const std::map<std::string, uint64_t> carried = pins_in(*store_);
    EXPECT_THAT(carried, ::testing::IsSupersetOf(pins));
    // A copier that crashed in the middle of a move has left its temporary pin.
    for (const auto& pin : carried) {
      if (pin.first.starts_with('-')) store_->remove(keys::pin(pin.first), {});
    }
    check_what_it_shows();
    EXPECT_THAT(verify_stream(calm_, options_.trust, {1}).problems, ::testing::IsEmpty());
  }

 private:
  Stream link(const std::shared_ptr<MemoryStore>& store, const std::shared_ptr<bool>& crashed) {
    return stream_through(network_, std::make_shared<FaultyStore>(network_, crashed, store));
  }

  Network& network_;
  CopyOptions options_;
  Check check_;
  std::shared_ptr<MemoryStore> store_ = std::make_shared<MemoryStore>("replica");
  Stream calm_ = stream_through(network_, store_);
};

}  // namespace pulse::testing
