// Readers that move between a stream's replicas.
#include "replica_fixture.h"

namespace pulse::testing {
namespace {

class FailingOver : public ReplicaTest {
 protected:
  Subscriber& reader(ReaderOptions options = {}) {
    options.observer = observer();
    return reader_.emplace(Stream::of_replicas({replica_, origin_}, observer()),
                           SubscriberOptions{std::move(options)});
  }

  // The version that the reader holds after one look.
  std::optional<uint64_t> look() {
    if (std::optional<Update> update = reader_->stage({}, kNoWait)) {
      EXPECT_EQ(contents(*update), models_.at(update->arrival().info.version));
      update->commit();
    }
    return reader_->version();
  }

  static void set_down(MemoryStore& store, bool is_down) {
    store.set_hook([is_down](std::string_view, const std::string&) {
      if (is_down) fail(Code::kUnavailable, "no route");
    });
  }

  std::optional<Subscriber> reader_;
};

TEST_F(FailingOver, LeavesTheFallbackAloneWhileTheReplicaIsKeptUp) {
  publish_versions(2);
  copy();
  reader();
  for (uint64_t version = 1; version < 5; ++version) {
    publish_versions(1);
    const uint64_t requests = store_->requests;
    wait(Seconds(20));
    EXPECT_EQ(look(), version);
    EXPECT_EQ(store_->requests, requests);
    copy();
  }
}

TEST_F(FailingOver, GoesToTheFallbackAndComesBackWithoutLosingAVersion) {
  publish_versions(2);
  copy();
  reader();
  EXPECT_EQ(look(), 1);
  set_down(*replica_store_, true);
  publish_versions(2);
  EXPECT_EQ(look(), 3);
  EXPECT_THAT(heard(), HasSubstr("reading from memory for now: no route"));

  set_down(*replica_store_, false);
  set_down(*store_, true);
  wait(Seconds(6));
  for (int poll = 0; poll < 20; ++poll) EXPECT_EQ(look(), 3);
  EXPECT_THAT(heard(), HasSubstr("reading from replica again"));
  set_down(*store_, false);
  publish_versions(1);
  copy();
  EXPECT_EQ(look(), 4);
}

TEST_F(FailingOver, LeavesAReplicaWhoseCopierHasStoppedButStillUsesItsData) {
  publish_versions(2);
  copy();
  reader();
  EXPECT_EQ(look(), 1);
  publish_versions(1);
  wait(Seconds(31));
  EXPECT_EQ(look(), 2);
  EXPECT_THAT(heard(), HasSubstr("nothing is being copied to replica"));

  fail_calls("get", objects_of(0).back());
  reader_->invalidate();
  reader_->stage({0}, kNoWait).value();
  EXPECT_EQ(faults_fired_, 0);
}

TEST_F(FailingOver, TakesWhatIsLostOrDamagedFromTheFallback) {
  publish_versions(4);
  copy();
  replica_store_->edit([&](auto& objects) {
    objects.erase(objects_of(1).back());
    objects.erase(keys::manifest(1));
    objects.at(objects_of(2).back()).back() ^= 1;
    objects.at(keys::manifest(3))[40] ^= 1;
  });
  reader();
  EXPECT_EQ(look(), 3);
}

TEST_F(FailingOver, SkipsAnEmptyPlaceAndReportsAnOutageOfAll) {
  publish_versions(1);
  reader();
  EXPECT_EQ(look(), 0);
  set_down(*store_, true);
  EXPECT_TRUE(fails([&] { look(); }, Code::kUnavailable, "no route"));
}

TEST_F(FailingOver, AReplicaThatIsBehindDoesNotMoveAChannelBack) {
  publish_versions(3);
  pin(stream_, 2, "prod");
  copy();
  set_down(*replica_store_, true);
  move_pin(stream_, 1, "prod");
  reader({.channel = "prod"});
  EXPECT_EQ(look(), 1);
  set_down(*replica_store_, false);
  wait(Seconds(6));
  EXPECT_EQ(look(), 1);
  EXPECT_THAT(heard(), HasSubstr("reading from replica again"));
  move_pin(stream_, 0, "prod");
  copy();
  EXPECT_EQ(look(), 0);
}

TEST_F(FailingOver, AStaleReplicaDoesNotHideThatTheStreamWasRecreated) {
  publish_versions(4);
  copy();
  reader();
  EXPECT_EQ(look(), 3);
  store_->edit([](auto& objects) { objects.clear(); });
  publish_versions(1);
  wait(Seconds(31));
  const auto poll_for_a_while = [&] {
    for (int poll = 0; poll < 20; ++poll) look();
  };
  EXPECT_TRUE(fails(poll_for_a_while, Code::kStreamReplaced, "replaced by a stream"));
}

TEST_F(FailingOver, LeavesAnOriginalThatComesBackAfterItsReplicaWasTakenOver) {
  publish_versions(2);
  copy();
  reader_.emplace(Stream::of_replicas({origin_, replica_}, observer()), SubscriberOptions{});
  set_down(*store_, true);
  Publisher successor(stream_on(replica_store_), {.takeover = true});
  advance(successor);
  EXPECT_EQ(look(), 2);

  set_down(*store_, false);
  advance(successor);
  for (int poll = 0; poll < 20; ++poll) {
    wait(Seconds(6));
    look();
  }
  EXPECT_EQ(look(), 3);
  EXPECT_THAT(heard(), HasSubstr("lacks a version that another place has"));
}

TEST_F(FailingOver, AFolderThatIsAheadOfAReplicaWaitsAndIsNotRolledBack) {
  publish_versions(2);
  copy();
  publish_versions(2);
  Puller(stream_, temp_ / "out").pull();
  Puller switched(replica_, temp_ / "out", {.accept_new_stream = true});
  EXPECT_TRUE(fails([&] { switched.pull(); }, Code::kNotFound, "is behind"));
  EXPECT_EQ(load_checkpoint(temp_ / "out"), models_[3]);
  publish_versions(1);
  copy();
  const Arrival arrival = switched.pull().value();
  EXPECT_EQ(arrival.patches, 1);
  EXPECT_FALSE(arrival.anchor);
}

}  // namespace
}  // namespace pulse::testing
