#include "base/fail.h"
#include "codec/crc64.h"
#include "loco/trainer.h"
#include "support/testing.h"

namespace pulse::loco::testing {
namespace {

using pulse::testing::fails;

Bytes resealed(Bytes message) {
  const size_t body = message.size() - sizeof(uint64_t);
  store(&message[body], codec::crc64(ByteView(message).first(body)));
  return message;
}

// Rank 0, about to receive the first message of rank 1.
class Receiver {
 public:
  explicit Receiver(const LocoOptions& options = kPaper)
      : trainer_(seed_trainer(options, 0)),
        own_(trainer_.encode(1)),
        before_(trainer_.replica.digest()) {}

  ::testing::AssertionResult refuses(const Bytes& message, Code code, std::string_view words) {
    auto result = fails([&] { trainer_.receive(1, {own_, message}); }, code, words);
    // The same message again shows that the weights and the error buffer are as they were.
    if (trainer_.replica.digest() != before_ || trainer_.encode(1) != own_) {
      return ::testing::AssertionFailure() << "the state changed";
    }
    return result;
  }

 private:
  Trainer trainer_;
  Bytes own_;
  std::string before_;
};

TEST(LocoRefusal, EveryDamagedByteAndEveryCut) {
  for (const LocoOptions& options : kMethods) {
    Receiver receiver(options);
    const Bytes whole = seed_trainer(options, 1).encode(1);
    for (size_t at = 0; at < whole.size(); ++at) {
      Bytes damaged = whole;
      damaged[at] ^= static_cast<uint8_t>(1 << at % 8);
      ASSERT_TRUE(receiver.refuses(damaged, Code::kCorrupt, "the message of replica 1")) << at;
      damaged.resize(std::max<size_t>(at, 1));  // No bytes at all mean that it is left out.
      ASSERT_TRUE(receiver.refuses(damaged, Code::kCorrupt, "checksum")) << at;
    }
  }
}

// Raw bits of a value can change and still make a valid message.
TEST(LocoRefusal, DamageUnderAGoodChecksumIsRefusedOrFinite) {
  for (const LocoOptions& options : kMethods) {
    const Bytes whole = seed_trainer(options, 1).encode(1);
    Trainer trainer = seed_trainer(options, 0);
    const Snapshot start(trainer);
    size_t refused = 0;
    for (size_t at = 0; at + sizeof(uint64_t) < whole.size(); ++at) {
      Bytes damaged = whole;
      damaged[at] ^= 0xFF;
      start.restore(trainer);
      try {
        trainer.receive(1, {trainer.encode(1), resealed(damaged)});
      } catch (const Error&) {
        ++refused;
      }
      for (const float weight : trainer.replica.state(0).theta) ASSERT_TRUE(std::isfinite(weight));
    }
    EXPECT_GT(refused, 100U);
  }
}

TEST(LocoRefusal, ANanInAMessage) {
  Bytes message = seed_trainer(kDense, 1).encode(1);
  store(&message[message.size() - 408], NAN);
  EXPECT_TRUE(Receiver(kDense).refuses(resealed(message), Code::kCorrupt, "a NaN"));
}

TEST(LocoRefusal, ANewerFormat) {
  Bytes message = seed_trainer(kPaper, 1).encode(1);
  ++message[7];
  EXPECT_TRUE(Receiver().refuses(resealed(message), Code::kUnsupported, "upgrade"));
}

TEST(LocoRefusal, TheMessageOfAnotherRun) {
  Receiver receiver;
  constexpr Code kWrong = Code::kInvalidArgument;
  EXPECT_TRUE(
      receiver.refuses(seed_trainer(kPaper, 1).encode(2), kWrong, "round 2, not of round 1"));
  EXPECT_TRUE(receiver.refuses(seed_trainer(kPaper, 0).encode(1), kWrong, "replica 0, not of"));
  EXPECT_TRUE(
      receiver.refuses(seed_trainer({.outer_lr = 1}, 1).encode(1), kWrong, "other settings"));
  Trainer other({{"a", Dtype::kF32, {30, 10}}, {"b", Dtype::kBF16, {70}}}, kPaper, 1, 2);
  EXPECT_TRUE(receiver.refuses(other.encode(1), kWrong, "other tensors"));
  Trainer drifted = seed_trainer(kPaper, 1);
  drifted.replica.state(1).theta[69] *= 2;
  EXPECT_TRUE(receiver.refuses(drifted.encode(1), Code::kWrongBase, "from different weights"));
}

TEST(LocoRefusal, WeightsThatHaveDiverged) {
  for (const LocoOptions& options : kMethods) {
    for (const float weight : {NAN, -NAN, INFINITY, -INFINITY, 0x1p60F}) {
      for (const size_t tensor : {0, 1}) {
        Trainer trainer = seed_trainer(options, 0);
        trainer.set(tensor, 69, weight);
        const std::string words = fmt::format("{} {}", quote(trainer.tensors[tensor].name),
                                              std::isfinite(weight) ? "has moved" : "holds a NaN");
        const LocoMessage message = trainer.replica.encode(1, 0, trainer.model());
        EXPECT_THAT(message.divergence, ::testing::HasSubstr(words));
        EXPECT_TRUE(message.bytes.empty());
      }
    }
  }
}

TEST(LocoRefusal, BadOptions) {
  const std::vector<std::pair<LocoOptions, std::string_view>> cases{
      {{.gain = 0}, "gain"},
      {{.gain = NAN}, "gain"},
      {{.value_bits = 0}, "value_bits"},
      {{.value_bits = 25}, "value_bits"},
      {{.floor = -1}, "floor"},
      {{.outer_lr = INFINITY}, "outer_lr"},
      {{.outer_momentum = 1}, "outer_momentum"}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(fails([&] { seed_trainer(bad.first, 0); }, Code::kInvalidArgument, bad.second));
  }
}

TEST(LocoRefusal, BadCalls) {
  constexpr Code kWrong = Code::kInvalidArgument;
  const TensorInfo tensor{"w", Dtype::kF32, {4}};
  const auto make = [](std::vector<TensorInfo> tensors, unsigned rank) {
    return LocoReplica(std::move(tensors), kPaper, rank, 2);
  };
  EXPECT_TRUE(fails([&] { make({{"w", Dtype::kF16, {4}}}, 0); }, Code::kUnsupported, "F16"));
  EXPECT_TRUE(fails([&] { make({tensor, tensor}, 0); }, kWrong, "two tensors"));
  EXPECT_TRUE(fails([&] { make({tensor}, 2); }, kWrong, "no replica 2"));
  LocoReplica replica = make({tensor}, 0);
  EXPECT_TRUE(fails([&] { (void)replica.state(1); }, kWrong, "no tensor 1"));
  const LiveModel none(std::vector<LiveTensor>{});
  EXPECT_TRUE(fails([&] { (void)replica.encode(1, 1, none); }, kWrong, "no segment 1"));
  EXPECT_TRUE(fails([&] { (void)replica.encode(1, 0, none); }, kWrong, "not the replica's"));
  EXPECT_TRUE(fails([&] { replica.check(1, 0, {}); }, kWrong, "0 messages for 2"));
}

}  // namespace
}  // namespace pulse::loco::testing
