// Pins that move, and the readers that follow them.
#include "fixture.h"
#include "pulse/fleet.h"

namespace pulse::testing {
namespace {

using Channels = StreamTest;

TEST_F(Channels, AReaderWaitsForEachMoveInEitherDirection) {
  publish_versions(4);
  Subscriber subscriber(stream_, {{.channel = "prod"}});
  EXPECT_FALSE(subscriber.stage({}, kNoWait));
  Model engine = zeroed(models_[0]);
  std::optional<uint64_t> last;
  for (const uint64_t version : {2, 3, 1, 2}) {
    EXPECT_EQ(move_pin(stream_, version, "prod"), std::exchange(last, version));
    subscriber.stage({}, kNoWait).value().apply_to(writable(engine));
    EXPECT_EQ(engine, models_[version]);
    EXPECT_FALSE(subscriber.stage({}, kNoWait));
  }
  EXPECT_EQ(store_->list("pins/", {}).size(), 1);
}

TEST_F(Channels, AFailedMoveLeavesThePin) {
  const SigningKey key = SigningKey::generate();
  publish_versions(6, {.key = key, .anchor_every = 2});
  pin(stream_, 5, "prod", key);
  collect_garbage(stream_, {.keep_versions = 1, .keep_anchors = 1});
  EXPECT_TRUE(fails([&] { move_pin(stream_, 1, "prod", key); }, Code::kNotFound, "no longer"));
  EXPECT_TRUE(fails([&] { move_pin(stream_, 9, "prod", key); }, Code::kNotFound, "no version 9"));
  EXPECT_TRUE(fails([&] { move_pin(stream_, 4, "prod"); }, Code::kInvalidArgument, "is signed"));
  EXPECT_TRUE(fails([&] { move_pin(stream_, 4, "prod", SigningKey::generate()); },
                    Code::kInvalidArgument, "is signed"));
  EXPECT_EQ(fetch({.pin = "prod"}, {{key.public_key()}}), models_[5]);
  EXPECT_EQ(store_->list("pins/", {}).size(), 1);
}

// One of the two runs whole, before each request of the other in turn.
TEST_F(Channels, AMoveAndACollectionNeverLeaveThePinWithoutItsData) {
  elements_ = 600;
  publish_versions(6, {.anchor_every = 2});
  pin(stream_, 5, "prod");
  const auto start = store_->edit([](auto& objects) { return objects; });
  const Stream stream = stream_on(store_, true);
  std::set<uint64_t> outcomes;
  const std::function<void()> move = [&] {
    static_cast<void>(fails([&] { move_pin(stream, 1, "prod"); }, Code::kNotFound, ""));
  };
  const std::function<void()> collect = [&] {
    collect_garbage(stream, {.keep_versions = 1, .keep_anchors = 1}, {1});
  };
  for (const auto& [outer, inner] : {std::pair(move, collect), std::pair(collect, move)}) {
    for (int moment = 0, left = -1; left < 0; ++moment) {
      store_->edit([&](auto& objects) { objects = start; });
      left = moment;
      store_->set_hook([&, &inner = inner](std::string_view, const std::string&) {
        if (left-- == 0) inner();
      });
      outer();
      store_->set_hook({});
      const uint64_t version = read_status(stream).pins.at("prod");
      ASSERT_EQ(fetch({.pin = "prod"}), models_[version]) << moment;
      outcomes.insert(version);
    }
  }
  EXPECT_EQ(outcomes, (std::set<uint64_t>{1, 5}));
}

class SkippingNonFinite : public StreamTest {
 protected:
  void publish(std::initializer_list<bool> diverged) {
    Publisher publisher(stream_);
    for (const bool is_bad : diverged) {
      const uint16_t first = is_bad ? 0x7FC0 : 0x3F80;
      std::array<uint16_t, 4> weights{first, ++step_, 0xFF80, 1};  // With a mask's -inf.
      const TensorView tensor{{"w", Dtype::kBF16, {4}},
                              {reinterpret_cast<uint8_t*>(weights.data()), 8}};
      publisher.publish({&tensor, 1})->wait();
    }
  }

  static std::optional<uint64_t> look(Subscriber& subscriber) {
    if (std::optional<Update> update = subscriber.stage({}, kNoWait)) update->commit();
    return subscriber.version();
  }

  uint16_t step_ = 0;
};

TEST_F(SkippingNonFinite, AReaderStaysAtTheLastSoundVersionUntilTheNext) {
  publish({false, false, true, true});
  Subscriber subscriber(stream_, {{.observer = observer(), .skip_non_finite = true}});
  EXPECT_EQ(look(subscriber), 1);
  EXPECT_THAT(heard(), HasSubstr("passing over the versions after 1"));
  publish({true, true, true, true, true, true});
  EXPECT_EQ(look(subscriber), 1);
  const uint64_t requests = store_->requests;
  EXPECT_EQ(look(subscriber), 1);
  EXPECT_LE(store_->requests - requests, 2);
  EXPECT_EQ(heard(), "");
  EXPECT_TRUE(fails([&] { subscriber.stage({2}, kNoWait); }, Code::kInvalidArgument, "NaN"));
  publish({false, true});
  EXPECT_EQ(look(subscriber), 10);

  Subscriber careless(stream_);
  EXPECT_EQ(look(careless), 11);
}

TEST_F(SkippingNonFinite, AChannelThatNamesABadVersionIsNotFollowed) {
  publish({false, true, false});
  Subscriber subscriber(stream_,
                        {{.observer = observer(), .channel = "prod", .skip_non_finite = true}});
  for (const auto& [pinned, held] : {std::pair(0, 0), {1, 0}, {2, 2}}) {
    move_pin(stream_, pinned, "prod");
    EXPECT_EQ(look(subscriber), held);
  }
  EXPECT_THAT(heard(), HasSubstr("the pin 'prod': version 1 has NaN"));
}

}  // namespace
}  // namespace pulse::testing
