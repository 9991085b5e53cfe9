// Two publishers, three readers, two garbage collectors and a pinner share a bad store.
// PULSE_SCHEDULES and PULSE_FIRST_SCHEDULE choose the seeds. PULSE_CRASH_STRIDE thins the sweep
// of crashes, for the sanitizers, under which it is ten times slower.
#include <malloc.h>

#include "faulty_store.h"
#include "fixture.h"
#include "stream/records.h"

namespace pulse::testing {
namespace {

using Base = SubscriberOptions::Base;

// A process that starts again after each crash.
template <typename State>
class Process {
 public:
  Process(Network& network, std::function<std::unique_ptr<State>(const Stream&)> start)
      : network_(network), start_(std::move(start)) {}

  State& operator*() {
    if (!state_ || connection_->crashed()) {
      state_.reset();
      connection_ = std::make_shared<FaultyStore>(network_);
      state_ = start_(stream_on(connection_, true));
    }
    return *state_;
  }
  void stop() { state_.reset(); }

 private:
  Network& network_;
  std::function<std::unique_ptr<State>(const Stream&)> start_;
  std::shared_ptr<FaultyStore> connection_;
  std::unique_ptr<State> state_;
};

class Simulation {
 public:
  Simulation(uint64_t seed, std::optional<uint64_t> crash_at)
      : network_(seed), dice_(network_.scheduler) {
    const auto sometimes = [&](double most) {
      return crash_at || dice_.chance(0.25) ? 0 : most / static_cast<double>(1 + dice_.below(8));
    };
    network_.weather = {0.3 / static_cast<double>(1 + dice_.below(6)),
                        sometimes(0.02),
                        sometimes(0.02),
                        sometimes(0.1),
                        dice_.chance(0.2) ? sometimes(0.2) : 0,
                        sometimes(0.01),
                        crash_at};
    writing_.codec = std::array{Codec::kContext, Codec::kValues, Codec::kValuesLz4}[dice_.below(3)];
    writing_.anchor_every = dice_.below(4);
    writing_.retention = {1 + dice_.below(3), dice_.below(3)};
    writing_.threads = reading_.threads = 1;
    if (dice_.chance(0.1)) {
      writing_.key = SigningKey::generate();
      reading_.trust.keys = {writing_.key->public_key()};
    }
    if (dice_.chance(0.05)) disk_.emplace();
  }

  void run() {
    for (int reader = 0; reader < 3; ++reader) add_reader(reader);
    std::vector<std::function<void()>> actors{[&] { publish(0); }, [&] { publish(1); },
                                              [&] { collect(); }, [&] { collect(); },
                                              [&] { pin_and_unpin(); }};
    for (const auto& reader : readers_) {
      actors.emplace_back([&] { repeat(6, [&] { reader(any_selector()); }); });
    }
    dice_.run(actors);

    network_.weather = {};
    while (!network_.late_writes.empty()) network_.land_late_write();
    // Rot may rightly cost old versions, but one more publish must still bring everyone along.
    const bool may_have_lost = network_.faults.contains("rot");
    if (!may_have_lost) check_retained();
    Publisher last(calm_, writing_);
    const uint64_t head = send(last).wait().info.version;
    last.close();
    for (const auto& reader : readers_) EXPECT_EQ(reader({}), head);
    if (may_have_lost) return;
    for (const std::string& name : doubtful_pins_) network_.store->remove("pins/" + name, {});
    collect_garbage(calm_, {}, {1});
    EXPECT_THAT(verify_stream(calm_, reading_.trust, {1}).problems, ::testing::IsEmpty());
  }

  [[nodiscard]] const Network& network() const { return network_; }

 private:
  // Takes steps that may fail, spread over the time that the publishers run.
  void repeat(int times, const std::function<void()>& step) {
    for (; times > 0; --times) {
      const size_t wanted = attempts_.size() + dice_.below(kAttempts * 2 / times + 1);
      while (publishers_ > 0 && attempts_.size() < wanted) dice_.yield();
      may_fail(step);
    }
  }

  std::optional<Code> may_fail(const std::function<void()>& step) {
    try {
      step();
      return std::nullopt;
    } catch (const Error& error) {
      EXPECT_THAT(error.code(),
                  ::testing::AnyOf(Code::kUnavailable, Code::kCorrupt, Code::kNotFound,
                                   Code::kFenced, Code::kUnsupported))
          << error.what();
      return error.code();
    }
  }

  std::optional<Manifest> stored_manifest(uint64_t version) {
    const std::optional<Bytes> bytes = network_.store->get(keys::manifest(version), {kMiB}, {});
    return bytes ? std::optional(Manifest::decode(*bytes)) : std::nullopt;
  }

  const Model& published(uint64_t version) {
    return attempts_.at(std::stoul(stored_manifest(version).value().metadata.at("attempt")));
  }

  uint64_t versions() { return network_.store->list("versions/", {}).size(); }

  Receipt send(Publisher& publisher) {
    const std::string attempt = std::to_string(attempts_.size());
    const Model& model =
        attempts_.emplace_back(attempts_.empty() ? Model{make_model(600)[0], make_model(0)[4]}
                                                 : stepped(attempts_.back(), dice_.below(1000)));
    return publisher
        .publish(views(model), {}, {{}, {{"attempt", attempt}}, false, dice_.chance(0.05)})
        .value();
  }

  void publish(int number) {
    PublisherOptions options = writing_;
    options.takeover = dice_.chance(0.4);
    options.collect_garbage = dice_.chance(0.2);
    if (disk_) options.state = *disk_ / fmt::format("state-{}", number);
    Process<Publisher> process(network_, [&](const Stream& stream) {
      return std::make_unique<Publisher>(stream, options);
    });
    // The second often starts once the first is well under way, as a replacement would.
    const size_t start = number * dice_.below(kAttempts);
    while (attempts_.size() < start) dice_.yield();
    for (size_t step = 0; step < kAttempts; ++step) {
      const std::optional<Code> failure = may_fail([&] {
        const Receipt receipt = send(*process);
        if (dice_.chance(0.4)) return;
        const VersionInfo info = receipt.wait().info;
        EXPECT_EQ(digest(views(published(info.version)), {1}), info.digest);
        if (dice_.chance(0.6)) (*process).flush();
      });
      if (failure == Code::kFenced && dice_.chance(0.7)) process.stop();
    }
    process.stop();
    --publishers_;
  }

  Selector any_selector() {
    if (dice_.chance(0.15)) return {dice_.below(versions() + 1)};
    if (dice_.chance(0.1) && !pins_.empty()) return {{}, {}, pins_.begin()->first};
    return {};
  }

  void add_reader(int number) {
    if (disk_ && number == 0) return add_puller();
    SubscriberOptions options{
        reading_, static_cast<Base>(dice_.below(writing_.codec == Codec::kContext ? 2 : 3))};
    if (disk_ && options.base == Base::kMirror)
      options.mirror = *disk_ / fmt::format("mirror-{}", number);
    const auto process = std::make_shared<Process<Subscriber>>(
        network_,
        [options](const Stream& stream) { return std::make_unique<Subscriber>(stream, options); });
    const auto engine = std::make_shared<Model>(zeroed({make_model(600)[0], make_model(0)[4]}));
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

  void add_puller() {
    const fs::path folder = *disk_ / "pulled";
    const auto process =
        std::make_shared<Process<Puller>>(network_, [=, this](const Stream& stream) {
          return std::make_unique<Puller>(stream, folder, reading_);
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

  Stream connect() { return stream_on(std::make_shared<FaultyStore>(network_), true); }

  void collect() {
    repeat(3, [&] { collect_garbage(connect(), {}, {1}); });
  }

  void pin_and_unpin() {
    int count = 0;
    repeat(4, [&] {
      if (!pins_.empty() && dice_.chance(0.2)) {
        const std::string name = *doubtful_pins_.insert(pins_.extract(pins_.begin()).key()).first;
        return unpin(connect(), name);
      }
      const std::string name = *doubtful_pins_.insert(std::to_string(count++)).first;
      // Mostly at the edge of what is kept, where it races with collectors.
      const uint64_t version = versions() - std::min(versions(), 1 + dice_.below(6));
      pin(connect(), version, name, writing_.key);
      doubtful_pins_.erase(name);
      pins_[name] = version;
    });
  }

  void check_retained() {
    std::set<uint64_t> retained;
    for (uint64_t back = 1; back <= std::min(versions(), *writing_.retention->versions); ++back)
      retained.insert(versions() - back);
    for (const auto& pinned : pins_) retained.insert(pinned.second);
    for (const uint64_t version : retained) {
      Subscriber subscriber(calm_, {reading_});
      EXPECT_EQ(contents(subscriber.stage({version}, kNoWait).value()), published(version));
    }
  }

  static constexpr size_t kAttempts = 6;  // By each publisher.

  Network network_;
  Scheduler& dice_;
  Stream calm_ = stream_on(network_.store, true);
  PublisherOptions writing_;
  ReaderOptions reading_;
  std::optional<TempFolder> disk_;
  std::deque<Model> attempts_;
  int publishers_ = 2;
  std::map<std::string, uint64_t> pins_;
  std::set<std::string> doubtful_pins_;
  std::vector<std::function<std::optional<uint64_t>(const Selector&)>> readers_;
};

uint64_t setting(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

class Simulating : public ::testing::Test {
 protected:
  // Returns the number of requests.
  uint64_t play(uint64_t seed, std::optional<uint64_t> crash_at = {}) {
    SCOPED_TRACE(fmt::format("schedule {}, crash at {}", seed,
                             crash_at ? std::to_string(*crash_at) : "random"));
    Simulation simulation(seed, crash_at);
    EXPECT_NO_THROW(simulation.run());
    for (const auto& [fault, count] : simulation.network().faults) faults_[fault] += count;
    return simulation.network().requests;
  }

  void SetUp() override {
    // The codecs' buffers are made thousands of times, and fresh pages would take most of the run.
    mallopt(M_MMAP_THRESHOLD, 32 * kMiB);
    mallopt(M_TRIM_THRESHOLD, kGiB);
    mallopt(M_ARENA_MAX, 1);
  }

  std::map<std::string, uint64_t> faults_;
};

TEST_F(Simulating, RandomSchedules) {
  const uint64_t first = setting("PULSE_FIRST_SCHEDULE", 0);
  const uint64_t count = setting("PULSE_SCHEDULES", 300);
  uint64_t requests = 0;
  for (uint64_t seed = first; seed < first + count && !HasFailure(); ++seed) requests += play(seed);
  fmt::print("{} requests; faults: {}\n", requests, ::testing::PrintToString(faults_));
  EXPECT_TRUE(count < 100 || faults_.size() == 8);
}

// One schedule without other faults, again and again: a crash before and after each of its
// requests.
TEST_F(Simulating, ACrashAtEveryRequest) {
  const uint64_t seed = setting("PULSE_FIRST_SCHEDULE", 0);
  const uint64_t stride = setting("PULSE_CRASH_STRIDE", 1);
  uint64_t plays = 0;
  for (; faults_["crash"] == plays && !HasFailure(); ++plays) play(seed, plays * stride);
  EXPECT_GT(plays * stride, 200);
}

}  // namespace
}  // namespace pulse::testing
