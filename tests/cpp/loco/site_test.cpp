#include "loco/simulated_site.h"
#include "support/testing.h"

namespace pulse::loco::testing {
namespace {

using pulse::testing::fails;
using sites::Outcome;
using ::testing::Each;
using ::testing::HasSubstr;

class LocoSites : public ::testing::Test {
 protected:
  void start() {
    for (size_t site = 0; site < plan_.sites; ++site) add(site).join();
    team_[0]->site.wait_for_upkeep({});
  }

  SimulatedSite& add(size_t number) {
    return *team_.emplace_back(std::make_unique<SimulatedSite>(network_, plan_, number));
  }

  // These sites train and sync at the same time.
  std::vector<Outcome> round_of(const std::vector<size_t>& members,
                                LocoContent content = LocoContent::kMove) {
    std::vector<Outcome> outcomes(members.size());
    std::vector<std::function<void()>> actors;
    for (size_t i = 0; i < members.size(); ++i) {
      actors.emplace_back([&, i] {
        if (content == LocoContent::kMove) team_[members[i]]->trainer.train();
        outcomes[i] = team_[members[i]]->sync(content).outcome;
      });
    }
    network_.scheduler.run(actors);
    return outcomes;
  }

  double seconds_of_round(const std::vector<size_t>& members) {
    const Seconds began = network_.scheduler.now();
    EXPECT_THAT(round_of(members), Each(Outcome::kMerged));
    return (network_.scheduler.now() - began).count();
  }

  std::string checksum(size_t site) { return team_[site]->trainer.replica.shared_checksum(); }

  // A site looks at the store at least once a second.
  static constexpr double kLooking = 1;

  Network network_{1};
  RunPlan plan_;
  std::vector<std::unique_ptr<SimulatedSite>> team_;
};

TEST_F(LocoSites, DenseRoundsAreThoseOfAProcessGroup) {
  plan_.method = kDense;
  start();
  std::vector<Trainer> group;
  for (unsigned rank = 0; rank < 3; ++rank) {
    group.emplace_back(team_[0]->trainer.tensors, kDense, rank, 3).random =
        team_[rank]->trainer.random;
  }
  for (uint64_t round = 1; round <= 3; ++round) {
    round_of({0, 1, 2});
    Messages messages;
    for (Trainer& trainer : group) {
      trainer.train();
      messages.push_back(trainer.encode(round));
    }
    for (Trainer& trainer : group) trainer.receive(round, messages);
    for (size_t site = 0; site < 3; ++site) {
      EXPECT_EQ(checksum(site), group[0].replica.shared_checksum());
      EXPECT_EQ(team_[site]->trainer.weights, group[0].weights);
    }
  }
}

TEST_F(LocoSites, ADeadSiteCostsOneDeadlineAndThenNothing) {
  start();
  EXPECT_LT(seconds_of_round({0, 1, 2}), 0.1);
  EXPECT_THAT(seconds_of_round({0, 1}),
              ::testing::AllOf(::testing::Ge(kDeadline.count()),
                               ::testing::Le(kDeadline.count() + kLooking)));
  for (int round = 0; round < 3; ++round) EXPECT_LT(seconds_of_round({0, 1}), 0.1);
}

TEST_F(LocoSites, ASiteThatIsTenTimesSlowerCostsAtMostADeadlineInARoundAndStillCounts) {
  start();
  constexpr Seconds kStep{1};
  bool is_over = false;
  int slow_merges = 0;
  std::vector<double> waits;
  const auto healthy = [&](size_t site) {
    for (int round = 0; round < 40; ++round) {
      network_.scheduler.sleep(kStep, {});
      team_[site]->trainer.train();
      const Seconds began = network_.scheduler.now();
      EXPECT_EQ(team_[site]->sync().outcome, Outcome::kMerged);
      waits.push_back((network_.scheduler.now() - began).count());
    }
    is_over = true;
  };
  network_.scheduler.run({[&] { healthy(0); }, [&] { healthy(1); },
                          [&] {
                            while (!is_over) {
                              for (int i = 0; i < 10; ++i) network_.scheduler.sleep(kStep, {});
                              team_[2]->trainer.train();
                              slow_merges += team_[2]->sync().sites == 3 ? 1 : 0;
                            }
                          }});
  EXPECT_THAT(waits, Each(::testing::Le(kDeadline.count() + kLooking)));
  EXPECT_LT(std::ranges::count_if(waits, [](double wait) { return wait > 2; }), ssize(waits) / 3);
  EXPECT_GE(slow_merges, 4);
}

// With no momentum and a rate of 1, theta moves by exactly the mean.
TEST_F(LocoSites, ALateMoveReachesALaterRound) {
  plan_.method = {.dense = true, .outer_lr = 1, .outer_momentum = 0, .threads = 1};
  start();
  Trainer& late = team_[2]->trainer;
  late.set(0, 0, late.get(0, 0) + 0x1p-13F);
  team_[2]->send();  // It is not uploaded until `finish`.
  round_of({0, 1});
  EXPECT_EQ(team_[2]->finish().outcome, Outcome::kKept);
  EXPECT_EQ(checksum(2), checksum(0));
  const float before = late.get(0, 0);
  EXPECT_EQ(team_[2]->sync().outcome, Outcome::kMerged);
  EXPECT_EQ(late.get(0, 0), before + 0x1p-13F);
}

TEST_F(LocoSites, TheCloserMayDieAtEachOfItsRequests) {
  for (uint64_t moment = 0;; ++moment) {
    Network network(moment);
    SimulatedSite first(network, plan_, 0);
    SimulatedSite closer(network, plan_, 1);
    first.join();
    closer.join();
    for (SimulatedSite* site : {&first, &closer}) site->trainer.train();
    first.send();
    network.weather.crash_at = 2 * network.requests + moment;
    const bool died = fails([&] { closer.sync(); }, Code::kCancelled);
    network.weather.crash_at.reset();
    first.finish();
    SimulatedSite again(network, plan_, 1);
    again.join();
    EXPECT_EQ(again.site.round(), 1U) << moment;
    EXPECT_EQ(again.trainer.weights, first.trainer.weights) << moment;
    if (network.faults["crash"] == 0) {
      EXPECT_FALSE(died);
      EXPECT_GT(moment, 20U);
      break;
    }
  }
}

TEST_F(LocoSites, ANanOrAHugeMoveIsNamedAndHarmsNobody) {
  start();
  round_of({0, 1, 2});
  for (const float weight : {NAN, 5e5F}) {
    team_[1]->trainer.set(0, 7, weight);
    const std::vector<Outcome> outcomes = round_of({0, 1, 2});
    EXPECT_EQ(outcomes[0], Outcome::kMerged);
    EXPECT_NE(outcomes[1], Outcome::kMerged);
    EXPECT_THAT(std::exchange(team_[0]->warnings, {}),
                ::testing::AllOf(HasSubstr(key_of(1).public_key().hex().substr(0, 8)),
                                 HasSubstr(std::isnan(weight) ? "holds a NaN" : "moved by 5e+05")));
    EXPECT_EQ(team_[1]->trainer.weights, team_[0]->trainer.weights);
    EXPECT_LT(std::abs(team_[0]->trainer.get(0, 7)), 4);
    EXPECT_THAT(round_of({0, 1, 2}), Each(Outcome::kMerged));
  }
}

TEST_F(LocoSites, AHugeMoveThatWasLateIsStillDropped) {
  plan_.method = kDense;
  start();
  team_[2]->trainer.set(0, 7, 5e5F);
  team_[2]->send();
  round_of({0, 1});
  EXPECT_EQ(team_[2]->finish().outcome, Outcome::kKept);
  EXPECT_EQ(round_of({0, 1, 2})[2], Outcome::kDiverged);
}

// Sites can be at different points of a schedule, and one with no reward moves only by weight
// decay.
TEST_F(LocoSites, AHealthyMoveIsNotDroppedForOthersThatAreTiny) {
  plan_.sites = 2;
  plan_.method = {.dense = true, .outer_momentum = 0, .threads = 1};
  start();
  const auto round_with = [&](float small, float large) {
    std::vector<std::function<void()>> actors;
    for (const size_t site : {0, 1}) {
      actors.emplace_back([&, site] {
        Trainer& trainer = team_[site]->trainer;
        trainer.set(0, 0, site == 0 ? small : large);
        trainer.set(0, 0, trainer.get(0, 0) + trainer.replica.state(0).theta[0]);
        EXPECT_EQ(team_[site]->sync().outcome, Outcome::kMerged) << small << " " << large;
      });
    }
    network_.scheduler.run(actors);
  };
  for (int round = 0; round < 3; ++round) round_with(1e-6F, 1e-3F);
  for (float small = 0.1F; small > 1e-5F; small /= 4) round_with(small, 0.1F);
}

TEST_F(LocoSites, ASiteAloneCannotRaiseTheLimitByRepeatingAHugeMove) {
  plan_.sites = 1;
  start();
  round_of({0});
  for (int round = 0; round < 10; ++round) {
    team_[0]->trainer.set(0, 7, 5e5F);
    EXPECT_THAT(round_of({0}), Each(Outcome::kDiverged));
  }
}

TEST_F(LocoSites, AnAnchorOfAnotherRunOfTheSameSitesIsIgnored) {
  plan_.anchor_backlog = 4;
  Network earlier(2);
  SimulatedSite before(earlier, plan_, 0);
  before.join();
  for (int round = 0; round < 40; ++round) {
    before.trainer.train();
    before.sync();
  }
  start();
  for (int round = 0; round < 12; ++round) round_of({0, 1, 2});
  ASSERT_TRUE(keys_under(network_, "results/000000000001").empty());
  for (const char* prefix : {"anchors/", "states/"}) {
    for (const std::string& key : keys_under(earlier, prefix)) {
      network_.store->put(key, earlier.store->get(key, {kMiB}, {}).value(), false, {});
    }
  }
  add(2).join();
  EXPECT_EQ(checksum(3), checksum(0));
}

TEST_F(LocoSites, AnAnnouncementDoesNotDelayARunThatIsUnderWay) {
  start();
  round_of({0, 1});
  network_.store->put(fmt::format("open/000000000002-{}-coming", key_of(2).public_key().hex()),
                      view_of("\n"), false, {});
  EXPECT_LT(seconds_of_round({0, 1}), 0.1);
}

TEST_F(LocoSites, TheStoreStaysSmallAndAnyoneCanJoin) {
  plan_.anchor_backlog = 16;
  start();
  const SiteCheckpoint old = team_[2]->save();
  size_t most_objects = 0;
  for (int round = 0; round < 40; ++round) {
    round_of({0, 1});
    most_objects = std::max(most_objects, keys_under(network_, "").size());
  }
  EXPECT_LT(most_objects, 40U);
  EXPECT_TRUE(keys_under(network_, "results/00000000001").empty());

  team_[2]->catch_up();
  add(2).join(&old);
  add(2).start_elsewhere();
  team_.back()->join();
  EXPECT_THAT(team_.back()->warnings, HasSubstr("did not begin with this site's weights"));
  for (size_t site = 2; site < team_.size(); ++site) {
    EXPECT_EQ(checksum(site), checksum(0));
    EXPECT_EQ(team_[site]->trainer.weights, team_[0]->trainer.weights);
  }
}

TEST_F(LocoSites, ASiteThatSleptThroughACollectionCannotCloseItsRoundAgain) {
  plan_.anchor_backlog = 4;
  start();
  team_[2]->trainer.train();
  team_[2]->send();
  // It stops just before its conditional create, until the round's result has been collected.
  bool has_slept = false;
  network_.store->set_hook([&](std::string_view verb, const std::string& key) {
    if (verb != "create" || !key.starts_with("results/") || std::exchange(has_slept, true)) return;
    for (int round = 0; round < 12; ++round) round_of({0});
  });
  EXPECT_EQ(team_[2]->finish().outcome, Outcome::kDiscarded);
  EXPECT_EQ(keys_under(network_, "results/000000000001").size(), 1U);
  team_[2]->catch_up();
  EXPECT_EQ(checksum(2), checksum(0));
}

TEST_F(LocoSites, ADamagedResultIsNeverReplaced) {
  start();
  team_[2]->trainer.train();
  team_[2]->send();
  for (int round = 0; round < 2; ++round) round_of({0, 1});
  network_.store->edit([](auto& objects) { objects.at("results/000000000001-0.json")[40] ^= 1; });
  EXPECT_TRUE(fails([&] { team_[2]->finish(); }, Code::kNotFound, "round 1 is missing or damaged"));
  EXPECT_EQ(keys_under(network_, "results/000000000001").size(), 1U);
}

TEST_F(LocoSites, SharedWeightsThatChangeInMemoryAreFetchedAgain) {
  start();
  for (int round = 0; round < 3; ++round) round_of({0, 1, 2});
  team_[1]->trainer.replica.state(0).momentum[3] += 1;
  round_of({0, 1, 2});
  EXPECT_THAT(team_[1]->warnings, HasSubstr("changed in this site's memory"));
  EXPECT_EQ(checksum(1), checksum(0));
}

TEST_F(LocoSites, AnOldCheckpointDoesNotSendItsErrorTwice) {
  start();
  round_of({0, 1, 2});
  const SiteCheckpoint saved = team_[2]->save();
  ASSERT_THAT(saved.buffers[2], ::testing::Contains(::testing::Ne(0)));
  add(2).join(&saved);
  EXPECT_THAT(team_.back()->buffers()[2], ::testing::ElementsAreArray(saved.buffers[2]));
  round_of({0, 1, 2});
  add(2).join(&saved);
  EXPECT_THAT(team_.back()->buffers()[2], Each(0));
}

TEST_F(LocoSites, ARoundWaitsForItsQuorumButNotForSitesThatHaveFinished) {
  plan_.quorum = 2;
  plan_.timeout = Seconds(30);
  start();
  EXPECT_TRUE(fails([&] { round_of({0}); }, Code::kUnavailable, "the quorum is 2"));
  network_.scheduler.run({[&] { EXPECT_EQ(team_[0]->finish().outcome, Outcome::kMerged); },
                          [&] { team_[1]->sync(LocoContent::kFlush); }});
  EXPECT_LT(seconds_of_round({0}), 0.1);

  // Nor does it after a restart, nor when a finished run is started once more and flushes again.
  add(0).join();
  EXPECT_LT(seconds_of_round({3}), 0.1);
  for (int flush = 0; flush < 2; ++flush) {
    EXPECT_THAT(round_of({3}, LocoContent::kFlush), Each(Outcome::kMerged));
  }
  EXPECT_TRUE(fails([&] { round_of({3}); }, Code::kUnavailable, "the quorum is 2"));
}

TEST_F(LocoSites, ASiteCountsOnceTheOthersTrustIt) {
  plan_.sites = 2;
  start();
  round_of({0, 1});
  add(2).join();
  EXPECT_THAT(round_of({0, 1, 2}),
              ::testing::ElementsAre(Outcome::kMerged, Outcome::kMerged, Outcome::kKept));
  EXPECT_THAT(team_[2]->warnings, HasSubstr("does not trust this one"));
  for (size_t site = 0; site < 2; ++site) team_[site]->trusted = public_keys(3);
  round_of({0, 1, 2});
  EXPECT_THAT(round_of({0, 1, 2}), Each(Outcome::kMerged));

  // One that stops trusting a closer cannot go its own way.
  team_[0]->trusted = public_keys(1);
  round_of({1, 2});
  EXPECT_TRUE(fails([&] { team_[0]->catch_up(); }, Code::kUntrusted, "add it to `trust`"));
}

TEST_F(LocoSites, TwoProcessesWithOneKeyAreToldSo) {
  start();
  add(2).join();
  for (int round = 0; round < 2; ++round) round_of({0, 1, 2});
  EXPECT_TRUE(fails([&] { team_[3]->catch_up(); }, Code::kFenced, "a key of its own"));
}

TEST_F(LocoSites, AWrongRunOrStoreIsRefused) {
  start();
  const SiteCheckpoint saved = team_[0]->save();
  plan_.method = kPaper;
  EXPECT_TRUE(fails([&] { add(1).join(); }, Code::kInvalidArgument, "differ in floor"));
  plan_.sites = 0;
  EXPECT_TRUE(fails([&] { add(kMostSites).join(); }, Code::kUntrusted, "not from a trusted site"));

  Network empty(2);
  EXPECT_TRUE(
      fails([&] { SimulatedSite(empty, plan_, 0).join(&saved); }, Code::kWrongBase, "not in"));
  Network careless(3);
  careless.store->ignores_conditions = true;
  EXPECT_TRUE(
      fails([&] { SimulatedSite(careless, plan_, 0).join(); }, Code::kUnsupported, "conditional"));
}

}  // namespace
}  // namespace pulse::loco::testing
