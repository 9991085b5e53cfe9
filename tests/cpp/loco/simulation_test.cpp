// Sites that are killed, join, lag, diverge and lose the store, beside a stranger who writes to it.
// PULSE_LOCO_SCHEDULES sets how many seeds run, and PULSE_LOCO_FIRST_SCHEDULE the first.
#include "base/text.h"
#include "loco/simulated_site.h"
#include "support/testing.h"

namespace pulse::loco::testing {
namespace {

class Schedule {
 public:
  explicit Schedule(uint64_t seed, bool breaks_the_store = false)
      : network_(seed), dice_(network_.scheduler), breaks_the_store_(breaks_the_store) {
    plan_.sites = 2 + dice_.below(4);
    plan_.method = dice_.chance(0.4) ? kUnbiased : kMethods[dice_.below(kMethods.size())];
    plan_.quorum = dice_.chance(0.3) ? 2 : 1;
    plan_.anchor_backlog = static_cast<double>(4 + dice_.below(12));
    plan_.timeout = Seconds(dice_.chance(0.2) ? 40 : 150);
    const auto maybe = [&](double chance) { return dice_.chance(0.6) ? chance : 0; };
    network_.weather = {.switching = 0.3,
                        .stalling = maybe(0.02),
                        .failing = maybe(0.01),
                        .corrupting = maybe(0.02),
                        .crashing = maybe(0.004),
                        .outages = maybe(0.002)};
  }

  void run() {
    std::vector<std::function<void()>> actors;
    for (size_t site = 0; site < plan_.sites; ++site)
      actors.emplace_back([=, this] { live(site); });
    if (dice_.chance(0.5)) actors.emplace_back([this] { meddle(); });
    dice_.run(actors);
    if (problems.empty()) check_the_end();
  }

  [[nodiscard]] const std::map<std::string, uint64_t>& events() const { return network_.faults; }

  std::vector<std::string> problems;

 private:
  static constexpr uint64_t kRounds = 7;

  [[nodiscard]] bool is_over() const { return newest_ >= kRounds || !problems.empty(); }
  void count(const char* event) { ++network_.faults[event]; }
  void pass(double seconds) { dice_.sleep(Seconds(seconds), {}); }

  void live(size_t number) {
    std::vector<SiteCheckpoint> disk;
    if (number != 0 && network_.fires("late start", 0.3)) pass(16);
    const double step_seconds = network_.fires("slow site", 0.2) ? 16 : 1;
    const bool overlaps = dice_.chance(0.3);
    while (!is_over()) {
      SimulatedSite own(network_, plan_, number);
      try {
        if (!disk.empty() && network_.fires("lost disk", 0.3)) disk.clear();
        if (disk.empty() && has_anchor() && network_.fires("other start", 0.5))
          own.start_elsewhere();
        if (!disk.empty()) count("resumed");
        own.join(disk.empty() ? nullptr : &disk[dice_.below(disk.size())]);
        observe(own);
        train(own, number, step_seconds, overlaps, disk);
      } catch (const Error& error) {
        if (error.code() == Code::kUnavailable) {
          count("timeout");
        } else if (error.code() != Code::kCancelled) {
          problems.push_back(fmt::format("site {}: {}", number, error.what()));
        }
        pass(dice_.chance(0.3) ? 16 : 0.5);
      }
    }
  }

  void train(SimulatedSite& own, size_t number, double step_seconds, bool overlaps,
             std::vector<SiteCheckpoint>& disk) {
    const auto finish = [&] {
      constexpr std::array kOutcomes{"merged", "kept", "dropped as huge", "discarded"};
      const sites::Outcome outcome = own.finish().outcome;
      count(kOutcomes.at(static_cast<size_t>(outcome)));
      observe(own);
      return outcome;
    };
    for (bool has_merged = false; !is_over();) {
      pass(step_seconds);
      own.trainer.train(-10);
      if (own.site.is_sending()) has_merged |= finish() == sites::Outcome::kMerged;
      if (network_.fires("NaN", 0.04)) own.trainer.set(dice_.below(2), 3, NAN);
      // One site in a run, once there is a usual size to compare with.
      if (number == 1 && has_merged && network_.fires("huge", 0.15)) own.trainer.set(0, 5, 1e12F);
      own.send();
      if (!overlaps) has_merged |= finish() == sites::Outcome::kMerged;
      if (!own.holds_theta() && own.site.is_sending() == overlaps) {
        problems.push_back(fmt::format("site {} does not hold the shared weights", number));
      }
      if (dice_.chance(0.3)) disk.push_back(own.save());
      if (dice_.chance(0.8)) own.site.wait_for_upkeep({});
      if (breaks_the_store_) network_.store->ignores_conditions = true;
    }
    if (own.site.is_sending()) finish();
    own.sync(LocoContent::kFlush);
    observe(own);
  }

  void observe(SimulatedSite& own) {
    const uint64_t round = own.site.round();
    const std::string checksum = own.trainer.replica.shared_checksum();
    const auto [known, is_new] = checksums_.emplace(round, checksum);
    if (!is_new) count("compared");
    if (known->second != checksum)
      problems.push_back(fmt::format("sites differ after round {}", round));
    for (const float weight : own.trainer.replica.state(0).theta) {
      if (!(std::abs(weight) < 5)) problems.push_back(fmt::format("round {} did harm", round));
    }
    newest_ = std::max(newest_, round);
  }

  bool has_anchor() {
    return std::ranges::any_of(keys_under(network_, "anchors/"),
                               [](const std::string& key) { return !key.ends_with("-0.json"); });
  }

  // A stranger, who can add objects and spoil messages that are on their way.
  void meddle() {
    MemoryStore& store = *network_.store;
    for (int turn = 0; turn < 20 && !is_over(); ++turn, pass(dice_.chance(0.5) ? 0.25 : 2)) {
      const std::vector<std::string> results = keys_under(network_, "results/");
      if (checksums_.empty() || results.empty()) continue;
      const uint64_t round = newest_ + 1 + dice_.below(2);
      const std::string victim = key_of(dice_.below(plan_.sites)).public_key().hex();
      const SigningKey& stranger = key_of(kMostSites);
      const auto any_of = [&](const std::vector<std::string>& keys) {
        return store.get(keys[dice_.below(keys.size())], {kMiB}, {}).value();
      };
      const auto add = [&](const char* event, const std::string& key, ByteView body) {
        if (store.create(key, body, {})) count(event);
      };
      const std::string slot = fmt::format("results/{:012}-{}.json", round, dice_.below(2));
      const uint64_t choice = dice_.below(6);
      if (choice == 0) add("junk result", slot, view_of("{}\n"));
      if (choice == 1 && round == newest_ + 1) {
        // The copy must not be of this round's own result, which would simply be that result.
        const Bytes copy = any_of(results);
        if (text_of(copy).find(fmt::format("\"round\":{},", round)) == std::string::npos) {
          add("replayed result", slot, copy);
        }
      }
      if (choice == 2) {
        add("stranger's result", slot, sites::sign(sites::Result{.round = round}, stranger).record);
      }
      if (choice == 3) {
        add("forged message", fmt::format("open/{:012}-{}-0123456789abcdef", round, victim),
            sites::sign(sites::Message{.round = round}, stranger).record);
      }
      if (choice == 4) {
        add("stranger's anchor", fmt::format("anchors/{:012}-0.json", round + 50),
            sites::sign(sites::Anchor{}, stranger).record);
      }
      if (const auto moves = keys_under(network_, "moves/"); choice == 5 && !moves.empty()) {
        store.put(moves[dice_.below(moves.size())], view_of("spoiled"), false, {});
        count("spoiled message");
      }
    }
  }

  // In calm weather, a site with an empty disk reaches the last weights, and tidies the store.
  void check_the_end() {
    network_.weather = {};
    network_.store->ignores_conditions = false;
    while (!network_.late_writes.empty()) network_.land_late_write();
    plan_.quorum = 1;
    SimulatedSite last(network_, plan_, 0);
    last.join();
    observe(last);
    if (last.site.round() < newest_ || !last.holds_theta())
      problems.emplace_back("a joiner is behind");
    if (keys_under(network_, "anchors/000000000000").empty()) count("collected");
  }

  using MemoryStore = pulse::testing::MemoryStore;

  Network network_;
  pulse::testing::Scheduler& dice_;
  const bool breaks_the_store_;
  RunPlan plan_;
  std::map<uint64_t, std::string> checksums_;
  uint64_t newest_ = 0;
};

uint64_t number_in(const char* variable, uint64_t usual) {
  const char* text = std::getenv(variable);
  return text == nullptr ? usual : parse_decimal(text).value();
}

TEST(LocoSimulation, EverySiteEndsEachRoundWithTheSameWeights) {
  const uint64_t first = number_in("PULSE_LOCO_FIRST_SCHEDULE", 0);
  const uint64_t schedules = number_in("PULSE_LOCO_SCHEDULES", 100);
  std::map<std::string, uint64_t> events;
  for (uint64_t seed = first; seed < first + schedules; ++seed) {
    Schedule schedule(seed);
    schedule.run();
    ASSERT_THAT(schedule.problems, ::testing::IsEmpty()) << "in schedule " << seed;
    for (const auto& [event, count] : schedule.events()) events[event] += count;
  }
  for (const auto& [event, count] : events) fmt::print("{:>9} {}\n", count, event);
  if (schedules < 100) return;
  for (const char* event : {"crash", "outage", "late write", "corrupt reply", "lost disk",
                            "other start", "resumed", "slow site", "kept", "NaN", "dropped as huge",
                            "junk result", "replayed result", "stranger's result", "forged message",
                            "stranger's anchor", "spoiled message", "collected"}) {
    EXPECT_GT(events[event], 0U) << event;
  }
}

TEST(LocoSimulation, ItNoticesAStoreThatLetsTwoSitesCloseOneRound) {
  const auto differ = ::testing::Contains(::testing::HasSubstr("sites differ"));
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Schedule schedule(seed, true);
    schedule.run();
    if (::testing::Value(schedule.problems, differ)) return;
  }
  FAIL() << "no schedule failed";
}

}  // namespace
}  // namespace pulse::loco::testing
