#include "publish/lease.h"

#include "simulated_job.h"
#include "stream/records.h"

namespace pulse::testing {
namespace {

// On the scheduler's clock, so that no test waits or depends on the machine's speed.
class Leasing : public StreamTest {
 protected:
  struct Trainer {
    std::shared_ptr<bool> crashed;
    std::unique_ptr<Publisher> publisher;
  };

  Trainer start(const PublisherOptions& options = {}) {
    const auto crashed = std::make_shared<bool>();
    const auto link = std::make_shared<FaultyStore>(network_, crashed);
    return {crashed, std::make_unique<Publisher>(stream_through(network_, link), options)};
  }
  void pass(int seconds) {
    while (seconds-- > 0) clock_.sleep(Seconds(1), {});
  }

  Network network_{0};
  Scheduler& clock_ = network_.scheduler;
};

TEST_F(Leasing, ANewcomerIsRefusedForAsLongAsTheTrainerRuns) {
  const Trainer running = start();
  advance(*running.publisher);
  const Trainer stray = start();
  for (const int idle : {0, 3600}) {
    pass(idle);
    const Seconds began = clock_.now();
    EXPECT_TRUE(fails([&] { advance(*stray.publisher); }, Code::kFenced, "is running"));
    EXPECT_LE(clock_.now() - began, Lease::kRenewalPeriod + Seconds(1));
    EXPECT_FALSE(advance(*running.publisher).full);
  }
  running.publisher->close();
  const Seconds closed = clock_.now();
  EXPECT_EQ(advance(*stray.publisher).version, 3);
  EXPECT_EQ(clock_.now(), closed);
}

TEST_F(Leasing, ARestartWaitsOutTheLeaseAndNeedsNoFlag) {
  const Trainer first = start();
  advance(*first.publisher);
  *first.crashed = true;
  EXPECT_FALSE(advance(*start({.observer = observer()}).publisher).full);
  EXPECT_EQ(clock_.now(), Lease::kDuration);
  EXPECT_THAT(heard(), HasSubstr("waiting up to 30 s"));
}

TEST_F(Leasing, AnOutageDoesNotRunTheLeaseOut) {
  const Trainer running = start();
  advance(*running.publisher);
  network_.weather.outages = 1e-9;
  clock_.run({[&] { EXPECT_TRUE(fails([&] { advance(*start().publisher); }, Code::kFenced)); },
              [&] {
                pass(2);
                network_.down_until[network_.store.get()] = clock_.now() + Seconds(200);
              }});
  EXPECT_GT(clock_.now(), Seconds(200));
  EXPECT_EQ(advance(*running.publisher).version, 1);
}

TEST_F(Leasing, AReplacedTrainerCannotHandTheStreamToANewcomer) {
  const Trainer hung = start();
  advance(*hung.publisher);
  pass(2);
  const Trainer successor = start({.takeover = true});
  const std::string writer = advance(*successor.publisher).writer;
  for (int second = 0; second < 60; ++second) {
    pass(1);
    const Bytes record = network_.store->get(keys::kLease, {kMiB}, {}).value();
    EXPECT_EQ(decode_notes("lease", record)["writer"], writer);
  }
  EXPECT_TRUE(fails([&] { advance(*hung.publisher); }, Code::kFenced));
  hung.publisher->close();
  EXPECT_TRUE(fails([&] { advance(*start().publisher); }, Code::kFenced, "is running"));
}

TEST_F(Leasing, TheLoserOfARaceLeavesNothingThatLetsItsRestartIn) {
  const Trainer winner = start();
  const Receipt won = winner.publisher->publish(views(next_weights())).value();
  network_.store->remove(keys::kLease, {});  // As if both had looked before either wrote.
  const Trainer loser = start();
  const Receipt lost = loser.publisher->publish(views(next_weights())).value();
  won.wait();
  EXPECT_TRUE(fails([&] { lost.wait(); }, Code::kFenced));
  loser.publisher->close();
  const Bytes record = network_.store->get(keys::kLease, {kMiB}, {}).value();
  EXPECT_EQ(decode_notes("lease", record)["machine"], "");
  EXPECT_TRUE(fails([&] { advance(*start().publisher); }, Code::kFenced, "is running"));
  EXPECT_EQ(advance(*winner.publisher).version, 1);
}

TEST_F(Leasing, ALateCommitOfTheCrashedRunCostsOnlyOneVersion) {
  const Trainer first = start();
  advance(*first.publisher);
  advance(*first.publisher);
  *first.crashed = true;
  auto late =
      network_.store->edit([](auto& objects) { return objects.extract(keys::manifest(1)); });
  const Trainer second = start();
  const Receipt lost = second.publisher->publish(views(next_weights())).value();
  network_.store->edit([&](auto& objects) { objects.insert(std::move(late)); });
  second.publisher->publish(views(next_weights()));
  const VersionInfo info = advance(*second.publisher);
  EXPECT_EQ(info.version, 2);
  EXPECT_FALSE(info.full);
  EXPECT_TRUE(fails([&] { lost.wait(); }, Code::kUnavailable, "late commit"));
}

}  // namespace
}  // namespace pulse::testing
