// Replicas. tests/e2e/test_cli_copy.py covers `pulse copy --follow`, and simulation_test.cpp a copy
// that races with everything else.
#include "replica_fixture.h"

namespace pulse::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

using Copying = ReplicaTest;

TEST_F(Copying, GivesTheSameBytesWithNoKey) {
  const SigningKey key = SigningKey::generate();
  publish_versions(7, {.key = key, .anchor_every = 3});
  pin(stream_, 2, "best", key);
  const CopyReport report = copy();
  EXPECT_EQ(objects_in(*replica_store_), objects_in(*store_));
  EXPECT_EQ(report.versions, 7);
  EXPECT_EQ(report.anchors, 2);
  EXPECT_THAT(report.pins, ElementsAre("best"));
  EXPECT_EQ(from_replica({.pin = "best"}, {{key.public_key()}}), models_[2]);
  EXPECT_EQ(copy().bytes, 0);
}

TEST_F(Copying, CarriesRetentionWhateverPolicyTheSourceUsed) {
  publish_versions(8, {.anchor_every = 2});
  pin(stream_, 1, "early");
  copy();
  publish_versions(6, {.anchor_every = 2});
  copy();
  collect_garbage(stream_, {.keep_versions = 2, .keep_anchors = 3});
  EXPECT_GT(copy().deleted_objects, 0);
  EXPECT_EQ(objects_in(*replica_store_), objects_in(*store_));

  // A new replica gets the old anchors and the pin's route too.
  replica_store_->edit([](auto& objects) { objects.clear(); });
  copy();
  EXPECT_EQ(objects_in(*replica_store_), objects_in(*store_));
  EXPECT_THAT(verify_stream(replica_).problems, IsEmpty());
}

TEST_F(Copying, DeletesNothingThatTheSourceKeeps) {
  publish_versions(8, {.anchor_every = 2, .retention = Retention{1, 1}});
  EXPECT_EQ(copy().deleted_objects, 0);
  EXPECT_EQ(from_replica({1}), models_[1]);
}

// Before each write in turn, the copy is killed. The replica is first empty, and then further
// behind than the source keeps.
TEST_F(Copying, NeverShowsAVersionBeforeItsDataAndResumes) {
  elements_ = 600;
  publish_versions(2);
  copy();
  const auto behind = replica_store_->edit([](auto& objects) { return objects; });
  publish_versions(6, {.anchor_every = 3});
  pin(stream_, 4, "prod");
  collect_garbage(stream_, {.keep_versions = 2, .keep_anchors = 1});
  for (const auto& start : {std::map<std::string, Bytes>(), behind}) {
    unsigned kills = 0;
    for (bool was_killed = true; was_killed; ++kills) {
      replica_store_->edit([&](auto& objects) { objects = start; });
      was_killed = is_killed_at_write(kills);
      if (const std::optional<uint64_t> newest = History(replica_, {}, {}).newest()) {
        ASSERT_EQ(from_replica(), models_[*newest]) << kills;
      }
      if (replica_store_->size("pins/prod", {})) {
        ASSERT_EQ(from_replica({.pin = "prod"}), models_[4]) << kills;
      }
      copy();
      ASSERT_EQ(from_replica({.pin = "prod"}), models_[4]) << kills;
      ASSERT_EQ(from_replica(), models_[7]) << kills;
      ASSERT_EQ(replica_store_->list("versions/", {}).size(), 8) << kills;
    }
    EXPECT_GT(kills, 20);
  }
}

TEST_F(Copying, FetchesNoObjectTwiceAfterAKill) {
  publish_versions(4);
  std::multiset<std::string> fetched;
  store_->set_hook([&](std::string_view verb, const std::string& key) {
    if (verb == "get" && key.find("/part-") != std::string::npos) fetched.insert(key);
  });
  ASSERT_TRUE(is_killed_at_write(8));
  const size_t before = fetched.size();
  copy();
  EXPECT_GT(before, 1);
  // Only the one that was on its way.
  EXPECT_LE(fetched.size(), std::set(fetched.begin(), fetched.end()).size() + 1);
}

TEST_F(Copying, StopsBeforeDamageUntilAFullCopyLeadsAroundIt) {
  publish_versions(4);
  damage(objects_of(2).back());
  EXPECT_TRUE(fails([&] { copy(); }, Code::kCorrupt, "version 2 cannot be copied"));
  EXPECT_EQ(from_replica(), models_[1]);
  EXPECT_FALSE(replica_store_->size(objects_of(2).back(), {}));

  Publisher publisher(stream_);
  advance(publisher, {.full = true});
  EXPECT_TRUE(fails([&] { copy(); }, Code::kCorrupt, "has reached version 4, but version 2"));
  EXPECT_EQ(from_replica(), models_[4]);
}

TEST_F(Copying, MendsADamagedReplica) {
  publish_versions(6, {.anchor_every = 2});
  pin(stream_, 1, "early");
  collect_garbage(stream_, {.keep_versions = 2, .keep_anchors = 1});
  copy();
  replica_store_->edit([&](auto& objects) {
    for (const std::string& key : {objects_of(1).back(), objects_of(5).back(), keys::manifest(3),
                                   objects_of(4, true).back(), crc_list_of(5)}) {
      objects.erase(key);
    }
  });
  copy();
  EXPECT_EQ(objects_in(*replica_store_), objects_in(*store_));

  replica_store_->edit([&](auto& objects) {
    for (const std::string& key : {objects_of(1).back(), objects_of(5).back(), keys::manifest(2),
                                   objects_of(4, true).back(), keys::anchor(0), crc_list_of(5)}) {
      objects.at(key)[objects.at(key).size() / 2] ^= 1;
    }
  });
  EXPECT_GE(copy({.repair = true}).repaired, 4);
  EXPECT_EQ(objects_in(*replica_store_), objects_in(*store_));
}

TEST_F(Copying, MovesAndRemovesPinsButLeavesTheReplicasOwn) {
  publish_versions(4);
  pin(stream_, 1, "prod");
  pin(stream_, 1, "old");
  copy();
  pin(replica_, 2, "regional");
  move_pin(stream_, 3, "prod");
  unpin(stream_, "old");
  EXPECT_THAT(copy().pins, ElementsAre("old", "prod"));
  using Pins = std::map<std::string, uint64_t>;
  EXPECT_EQ(read_status(replica_).pins, (Pins{{"prod", 3}, {"regional", 2}}));

  move_pin(replica_, 0, "prod");
  copy();
  EXPECT_EQ(read_status(replica_).pins.at("prod"), 0);
  move_pin(stream_, 2, "prod");
  copy();
  EXPECT_EQ(read_status(replica_).pins.at("prod"), 2);
}

TEST_F(Copying, NeverWritesToAnOriginalOrToAnotherStreamsReplica) {
  publish_versions(3);
  copy();
  const auto original = objects_in(*store_);
  EXPECT_TRUE(
      fails([&] { copy_stream(replica_, stream_); }, Code::kInvalidArgument, "not a replica"));
  EXPECT_TRUE(fails([&] { copy_stream(stream_, stream_); }, Code::kInvalidArgument, "of itself"));
  EXPECT_EQ(objects_in(*store_), original);

  store_->edit([](auto& objects) { objects.clear(); });
  EXPECT_TRUE(fails([&] { copy(); }, Code::kNotFound, "no stream"));
  models_.clear();
  publish_versions(5);
  EXPECT_TRUE(fails([&] { copy({.takeover = true}); }, Code::kStreamReplaced, "different ways"));
  EXPECT_EQ(objects_in(*replica_store_), original);
}

TEST_F(Copying, ATrainerMustTakeAReplicaOverAndTheOldOriginalCanThenFollowIt) {
  publish_versions(2);
  copy();
  Publisher stray(replica_);
  EXPECT_TRUE(fails([&] { advance(stray); }, Code::kFenced, "is a replica"));
  Publisher successor(replica_, {.takeover = true});
  EXPECT_FALSE(advance(successor).full);
  EXPECT_TRUE(fails([&] { copy(); }, Code::kInvalidArgument, "not a replica"));
  copy_stream(replica_, stream_, {.takeover = true});
  EXPECT_EQ(fetch(), models_[2]);
}

TEST_F(Copying, CopiesOnlyWhatATrustedKeySigned) {
  const SigningKey key = SigningKey::generate();
  publish_versions(2, {.key = key});
  pin(stream_, 0, "forged");
  const CopyOptions trusting{.trust = {{key.public_key()}}};
  EXPECT_TRUE(fails([&] { copy(trusting); }, Code::kCorrupt, "the pin 'forged' cannot be copied"));
  publish_versions(1, {.key = SigningKey::generate()});
  EXPECT_TRUE(fails([&] { copy(trusting); }, Code::kUntrusted, "version 2"));
  EXPECT_EQ(read_status(replica_).newest.version, 1);
  EXPECT_THAT(read_status(replica_).pins, IsEmpty());
}

}  // namespace
}  // namespace pulse::testing
