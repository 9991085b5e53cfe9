// Two trainers, which may be sharded, share a bad store with readers, garbage collectors, and a
// pinner that also moves a channel. Some schedules add a replica, between which and the original
// the readers move. Some build on a base or fork a stream, and then detach. Some have reverts.
//
// PULSE_SCHEDULES, PULSE_SHORT_SCHEDULES and PULSE_FIRST_SCHEDULE choose the seeds.
// PULSE_CRASH_STRIDE thins the sweep of crashes, for the sanitizers, under which it is ten times
// slower.
#include <malloc.h>

#include "publish/lease.h"
#include "simulated_base.h"
#include "simulated_replica.h"
#include "stream/records.h"

namespace pulse::testing {
namespace {

using Base = SubscriberOptions::Base;

// A process that starts again after each crash.
template <typename State>
class Process {
 public:
  using Start = std::function<std::unique_ptr<State>(const std::shared_ptr<bool>& crashed)>;

  explicit Process(Start start) : start_(std::move(start)) {}

  State& operator*() {
    if (!state_ || *crashed_) {
      state_.reset();
      crashed_ = std::make_shared<bool>();
      state_ = start_(crashed_);
    }
    return *state_;
  }

 private:
  Start start_;
  std::shared_ptr<bool> crashed_;
  std::unique_ptr<State> state_;
};

const Model& first_model() {
  static const Model model{make_model(600)[0], make_model(0)[4]};
  return model;
}

// How much happens in one schedule.
struct Cast {
  size_t attempts;  // By each trainer.
  int readers;
  bool upkeep;     // Collectors, a pinner, and readers that do not wait for the end.
  double signing;  // The share of schedules that sign, which is slow.
  double extras;   // The share that have a replica. Half as many have a base, or reverts.
};
constexpr Cast kWholeCast{6, 3, true, 0.1, 0.2};
constexpr Cast kTrainersAlone{2, 1, false, 0.01, 0};
constexpr const char* kChannel = "prod";

class Simulation {
 public:
  Simulation(uint64_t seed, const Cast& cast, std::optional<uint64_t> crash_at)
      : network_(seed), dice_(network_.scheduler), cast_(cast) {
    const auto sometimes = [&](double most) {
      return crash_at || dice_.chance(0.25) ? 0 : most / static_cast<double>(1 + dice_.below(8));
    };
    network_.weather = {0.3 / static_cast<double>(1 + dice_.below(6)),
                        sometimes(0.02),
                        sometimes(0.02),
                        sometimes(0.1),
                        dice_.chance(0.2) ? sometimes(0.2) : 0,
                        sometimes(cast.upkeep ? 0.01 : 0.03),
                        sometimes(cast.upkeep ? 0.01 : 0.05),
                        crash_at};
    writing_.codec = std::array{Codec::kContext, Codec::kValues, Codec::kValuesLz4}[dice_.below(3)];
    writing_.anchor_every = dice_.below(4);
    writing_.retention = {1 + dice_.below(3), dice_.below(3)};
    writing_.threads = reading_.threads = 1;
    if (dice_.chance(cast.signing)) {
      writing_.key = SigningKey::generate();
      reading_.trust.keys = {writing_.key->public_key()};
    }
    if (dice_.chance(0.05)) disk_.emplace();
    // The sweep of crashes would take several times as long. copy_test.cpp has one for copies.
    if (crash_at) return;
    if (dice_.chance(cast.extras / 2)) {
      base_.emplace(stepped(first_model(), 1000), dice_.chance(0.4));
      writing_.base = base_->name();
      reading_.seed = base_->seed();
    }
    has_reverts_ = dice_.chance(cast.extras / 2);
    if (dice_.chance(cast.extras)) {
      replica_.emplace(network_, reading_.trust, [this](const Stream& stream, uint64_t version) {
        check_restores(stream, version);
      });
    }
  }

  void run() {
    for (int reader = 0; reader < cast_.readers; ++reader) add_reader(reader);
    for (int number = 0; number < 2; ++number) add_job(number);
    std::vector<std::function<void()>> actors{[&] { train(0); }, [&] { train(1); }};
    if (cast_.upkeep) {
      actors.insert(actors.end(),
                    {[&] { collect(); }, [&] { collect(); }, [&] { pin_and_unpin(); }});
      if (replica_) actors.emplace_back([&] { copy(); });
      if (base_) actors.emplace_back([&] { repeat(2, [&] { disturb_base(); }); });
      if (has_reverts_) actors.emplace_back([&] { repeat(2, [&] { revert_to_any(); }); });
      for (const auto& reader : readers_) {
        actors.emplace_back([&] { repeat(cast_.attempts, [&] { reader(any_selector()); }); });
      }
    }
    dice_.run(actors);

    network_.weather = {};
    while (!network_.late_writes.empty()) network_.land_late_write();
    // Rot may rightly cost old versions, but one more publish must still bring everyone along.
    const bool may_have_lost = has_rotted();
    if (!may_have_lost && cast_.upkeep) check_retained();
    remove_doubtful_pins();
    // It needs no flag, however the others ended.
    Publisher last(calm_, writing_);
    const VersionOptions version = next_attempt();
    const uint64_t head = last.publish(views(attempts_.back()), {}, version)->wait().info.version;
    last.close();
    if (replica_) replica_->catch_up(calm_, may_have_lost);
    for (const auto& reader : readers_) EXPECT_EQ(reader({}), head);
    if (may_have_lost || !cast_.upkeep) return;
    if (base_) stand_alone();
    collect_garbage(calm_, {}, {1});
    EXPECT_THAT(verify_stream(calm_, reading_.trust, {1}).problems, ::testing::IsEmpty());
    check_no_list_is_left_over();
    if (!replica_) return;
    replica_->catch_up(calm_, false);
    replica_->check_is_exact(pins_);
  }

  [[nodiscard]] const Network& network() const { return network_; }

 private:
  struct Author {
    const Job* job;
    uint64_t started;
  };

  // Takes steps that may fail, spread over the time that the publishers run.
  void repeat(size_t times, const std::function<void()>& step) {
    for (; times > 0; --times) {
      await_attempts(attempts_.size() + dice_.below(cast_.attempts * 2 / times + 1));
      may_fail(step);
    }
  }

  void await_attempts(size_t count) {
    dice_.wait_until([&] { return publishers_ == 0 || attempts_.size() >= count; });
  }

  static void may_fail(const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      EXPECT_THAT(error.code(),
                  ::testing::AnyOf(Code::kUnavailable, Code::kCorrupt, Code::kNotFound,
                                   Code::kCancelled, Code::kUnsupported))
          << error.what();
    }
  }

  std::optional<Manifest> stored_manifest(uint64_t version) {
    const std::optional<Bytes> bytes = network_.store->get(keys::manifest(version), {kMiB}, {});
    return bytes ? std::optional(Manifest::decode(*bytes)) : std::nullopt;
  }

  size_t attempt_of(uint64_t version) {
    return std::stoul(stored_manifest(version).value().metadata.at("attempt"));
  }
  const Model& published(uint64_t version) { return attempts_.at(attempt_of(version)); }

  uint64_t versions() { return network_.store->list("versions/", {}).size(); }

  VersionOptions next_attempt() {
    const std::string attempt = std::to_string(attempts_.size());
    attempts_.push_back(attempts_.empty() ? first_model()
                                          : stepped(attempts_.back(), dice_.below(1000)));
    return {{}, {{"attempt", attempt}}, dice_.chance(0.05), dice_.chance(0.05)};
  }

  void add_job(int number) {
    PublisherOptions options = writing_;
    options.takeover = dice_.chance(0.3);
    options.collect_garbage = cast_.upkeep && dice_.chance(0.2);
    options.skip_when_behind = dice_.chance(0.2);
    if (disk_) options.state = *disk_ / fmt::format("state-{}", number);
    jobs_.emplace_back(network_, options, dice_.chance(0.25) ? 2 + dice_.below(2) : 1);
  }

  // A job that has been running, and could renew its lease, is replaced only on purpose.
  void check_was_not_pushed_off(const Job& job) {
    // A revert is a third writer, which may take the lease and then release it.
    if (has_reverts_ || network_.lease_came_late ||
        job.longest_lease_gap() >= Lease::kDuration - Lease::kRenewalPeriod)
      return;
    uint64_t version = job.run().last_version + 1;
    while (authors_.at(attempt_of(version)).job == &job) ++version;
    const Author& rival = authors_.at(attempt_of(version));
    EXPECT_TRUE(rival.job->options().takeover || rival.started <= job.run().first_commit);
  }

  void train(int number) {
    Job& job = jobs_[number];
    // The second often starts once the first is well under way, as a replacement or a stray would.
    await_attempts(number * dice_.below(cast_.attempts + 1));
    const Seconds step_time(dice_.chance(0.5) ? 0 : 1 + dice_.below(16));
    for (size_t step = 0; step < cast_.attempts; ++step) {
      if (step_time.count() > 0) dice_.sleep(step_time, {});
      job.start_unless_running();
      authors_[attempts_.size()] = {&job, job.run().started};
      const VersionOptions version = next_attempt();
      const bool waits = dice_.chance(0.6);
      const Job::Outcome outcome = job.publish(attempts_.back(), version, waits, dice_.chance(0.6));
      if (outcome.committed) {
        EXPECT_EQ(digest(views(published(outcome.committed->version)), {1}),
                  outcome.committed->digest);
      }
      if (outcome.failure != Code::kFenced) continue;
      const bool had_committed = job.run().first_commit.has_value();
      ++network_.faults[had_committed ? "fenced" : "kept off"];
      if (had_committed) check_was_not_pushed_off(job);
      if (had_committed || dice_.chance(0.7)) job.stop();
    }
    job.stop();
    --publishers_;
  }

  Selector any_selector() {
    if (dice_.chance(0.15)) return {dice_.below(versions() + 1)};
    if (dice_.chance(0.1)) return {{}, {}, kChannel};
    if (dice_.chance(0.1) && !pins_.empty()) return {{}, {}, pins_.begin()->first};
    return {};
  }

  void add_reader(int number) {
    if (disk_ && number == 0) return add_puller();
    SubscriberOptions options{
        reading_, static_cast<Base>(dice_.below(writing_.codec == Codec::kContext ? 2 : 3))};
    if (disk_ && options.base == Base::kMirror)
      options.mirror = *disk_ / fmt::format("mirror-{}", number);
    const auto process =
        std::make_shared<Process<Subscriber>>([options, this](const auto& crashed) {
          return std::make_unique<Subscriber>(route(crashed), options);
        });
    if (options.base == Base::kMirror && dice_.chance(0.3)) return add_partial_reader(process);
    const auto engine = std::make_shared<Model>(zeroed(first_model()));
    readers_.emplace_back([=, this](const Selector& selector) {
      Subscriber& subscriber = **process;
      const std::optional<uint64_t> before = subscriber.version();
      if (before) {
        EXPECT_EQ(*engine, published(*before));
      }
      std::optional<Update> update = subscriber.stage(
          selector, kNoWait,
          options.base == Base::kTarget ? target_of(*engine) : std::vector<TargetTensor>());
      if (update && !dice_.chance(network_.weather.switching)) {
        update->apply_to(writable(*engine));
        EXPECT_EQ(*engine, published(update->arrival().info.version));
        EXPECT_TRUE(selector.version || selector.pin || subscriber.version() > before);
      }
      return subscriber.version();
    });
  }

  // It keeps one tensor, and now and then another in its place.
  void add_partial_reader(const std::shared_ptr<Process<Subscriber>>& process) {
    readers_.emplace_back([=, this](const Selector& selector) {
      Subscriber& subscriber = **process;
      const size_t tensor = dice_.chance(0.2) ? 1 : 0;
      const TensorInfo& info = first_model()[tensor].info;
      subscriber.impl().keep_only(TensorNames{info.name});
      if (std::optional<Update> update = subscriber.stage(selector, kNoWait)) {
        Bytes bytes(info.bytes());
        update->read(tensor, 0, bytes);
        EXPECT_EQ(bytes, published(update->arrival().info.version)[tensor].data);
        update->commit();
      }
      return subscriber.version();
    });
  }

  void add_puller() {
    const fs::path folder = *disk_ / "pulled";
    const auto process = std::make_shared<Process<Puller>>([=, this](const auto& crashed) {
      return std::make_unique<Puller>(route(crashed), folder, reading_);
    });
    readers_.emplace_back([=, this](const Selector& selector) -> std::optional<uint64_t> {
      may_fail([&] { (**process).pull(selector); });
      if (!fs::exists(folder)) return std::nullopt;
      std::optional<uint64_t> version;
      EXPECT_NO_THROW(version = verify_checkpoint(folder).version);
      EXPECT_EQ(load_checkpoint(folder), published(version.value()));
      return version;
    });
  }

  Stream connect() { return stream_through(network_, std::make_shared<FaultyStore>(network_)); }

  Stream route(const std::shared_ptr<bool>& crashed) {
    return replica_ ? replica_->any_route(crashed)
                    : stream_through(network_, std::make_shared<FaultyStore>(network_, crashed));
  }

  [[nodiscard]] bool has_rotted() const { return network_.faults.contains("rot"); }

  void collect() {
    repeat(3, [&] { collect_garbage(connect(), {}, {1}); });
  }

  void copy() {
    repeat(4, [&] {
      may_fail([&] { replica_->copy(); });
      if (!has_rotted()) replica_->check_what_it_shows();
    });
  }

  void disturb_base() {
    if (versions() == 0) return;
    // Detaching releases the parent, which a replica needs until it has been copied again.
    if (!has_detached_) base_->collect_parent();
    if (dice_.chance(0.5)) return;
    has_detached_ = true;
    detach(connect(), reading_.seed, {1});
    ++network_.faults["detach"];
  }

  // From here on, everything must work without the base.
  void stand_alone() {
    detach(calm_, reading_.seed, {1});
    base_->remove();
    reading_.seed.clear();
    check_retained();
  }

  void revert_to_any() {
    const uint64_t version = version_to_pin();
    try {
      const VersionInfo info =
          revert(connect(), {version},
                 {.key = writing_.key, .takeover = dice_.chance(0.5), .seed = reading_.seed}, {1});
      EXPECT_EQ(info.digest, digest(views(published(version)), {1}));
      ++network_.faults["revert"];
    } catch (const Error& error) {
      if (error.code() != Code::kFenced) throw;
    }
  }

  // Mostly at the edge of what is kept, where a pin races with collectors.
  uint64_t version_to_pin() { return versions() - std::min(versions(), 1 + dice_.below(6)); }

  void move_channel() {
    pins_.erase(kChannel);
    const uint64_t version = version_to_pin();
    move_pin(connect(), version, kChannel, writing_.key);
    ++network_.faults["moved pin"];
    // The write of a move that failed may still land.
    if (network_.late_writes.empty()) pins_[kChannel] = version;
  }

  void pin_and_unpin() {
    int count = 0;
    repeat(5, [&] {
      if (dice_.chance(0.4)) return move_channel();
      if (!pins_.empty() && pins_.begin()->first != kChannel && dice_.chance(0.2)) {
        return unpin(connect(), pins_.extract(pins_.begin()).key());
      }
      const std::string name = std::to_string(count++);
      const uint64_t version = version_to_pin();
      pin(connect(), version, name, writing_.key);
      pins_[name] = version;
    });
  }

  void check_retained() {
    std::set<uint64_t> retained;
    for (uint64_t back = 1; back <= std::min(versions(), *writing_.retention->versions); ++back)
      retained.insert(versions() - back);
    for (const auto& pinned : pins_) retained.insert(pinned.second);
    // Even after a move that failed, the channel names a version that can be had.
    if (const auto pins = pins_in(*network_.store); pins.contains(kChannel))
      retained.insert(pins.at(kChannel));
    for (const uint64_t version : retained) {
      check_restores(calm_, version);
      EXPECT_EQ(listed_crcs(calm_, version), crcs_of(published(version)));
    }
  }

  void check_restores(const Stream& stream, uint64_t version) {
    Subscriber subscriber(stream, {reading_});
    EXPECT_EQ(contents(subscriber.stage({version}, kNoWait).value()), published(version));
  }

  // A call that failed may have left a pin on a version that is gone.
  void remove_doubtful_pins() {
    for (const auto& [name, version] : pins_in(*network_.store)) {
      if (name != kChannel && !pins_.contains(name)) network_.store->remove(keys::pin(name), {});
    }
  }

  // Each list that a collection leaves belongs to a committed version that still has data.
  void check_no_list_is_left_over() {
    for (const StoredObject& list : network_.store->list(std::string(keys::kCrcLists), {})) {
      const uint64_t version = keys::version_in(list.key.substr(keys::kCrcLists.size())).value();
      if (version >= versions()) continue;  // It might still be committed.
      EXPECT_EQ(list.key, keys::crc_list(stored_manifest(version).value().data.folder));
      EXPECT_FALSE(network_.store->list(fmt::format("data/{:012}", version), {}).empty());
    }
  }

  Network network_;
  Scheduler& dice_;
  Cast cast_;
  Stream calm_ = stream_through(network_, network_.store);
  PublisherOptions writing_;
  ReaderOptions reading_;
  std::optional<TempFolder> disk_;
  std::optional<SimulatedBase> base_;
  bool has_detached_ = false;
  bool has_reverts_ = false;
  std::optional<SimulatedReplica> replica_;
  std::deque<Model> attempts_;
  std::deque<Job> jobs_;
  std::map<size_t, Author> authors_;  // Of each attempt.
  int publishers_ = 2;
  std::map<std::string, uint64_t> pins_;  // Those that are certain.
  std::vector<std::function<std::optional<uint64_t>(const Selector&)>> readers_;
};

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

class Simulating : public ::testing::Test {
 protected:
  // Returns the number of requests.
  uint64_t play(uint64_t seed, const Cast& cast, std::optional<uint64_t> crash_at = {}) {
    SCOPED_TRACE(fmt::format("schedule {}, crash at {}", seed,
                             crash_at ? std::to_string(*crash_at) : "random"));
    Simulation simulation(seed, cast, crash_at);
    EXPECT_NO_THROW(simulation.run());
    for (const auto& [fault, count] : simulation.network().faults) faults_[fault] += count;
    return simulation.network().requests;
  }

  void play_many(const Cast& cast, uint64_t count) {
    const uint64_t first = setting("PULSE_FIRST_SCHEDULE", 0);
    uint64_t requests = 0;
    for (uint64_t seed = first; seed < first + count && !HasFailure(); ++seed)
      requests += play(seed, cast);
    fmt::print("{} requests; faults: {}\n", requests, ::testing::PrintToString(faults_));
    EXPECT_TRUE(count < 300 || faults_.size() == (cast.upkeep ? 16 : 12));
  }

  void SetUp() override {
    // The codecs' buffers are made thousands of times, and fresh pages would take most of the run.
    mallopt(M_MMAP_THRESHOLD, 32 * kMiB);
    mallopt(M_TRIM_THRESHOLD, kGiB);
    mallopt(M_ARENA_MAX, 1);
  }

  std::map<std::string, uint64_t> faults_;
};

TEST_F(Simulating, RandomSchedules) { play_many(kWholeCast, setting("PULSE_SCHEDULES", 300)); }

TEST_F(Simulating, ShortSchedules) {
  play_many(kTrainersAlone, setting("PULSE_SHORT_SCHEDULES", 1000));
}

// One schedule without other faults, again and again: a crash before and after each of its
// requests.
TEST_F(Simulating, ACrashAtEveryRequest) {
  const uint64_t seed = setting("PULSE_FIRST_SCHEDULE", 0);
  const uint64_t stride = setting("PULSE_CRASH_STRIDE", 1);
  uint64_t plays = 0;
  for (; faults_["crash"] == plays && !HasFailure(); ++plays)
    play(seed, kWholeCast, plays * stride);
  EXPECT_GT(plays * stride, 200);
}

}  // namespace
}  // namespace pulse::testing
