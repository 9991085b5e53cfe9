#include <fmt/format.h>

#include <cfenv>

#include "codec/kernels.h"
#include "loco/plain.h"
#include "support/testing.h"

namespace pulse::loco::testing {
namespace {

// Around the sizes of a vector, a row of coders and a tile.
std::vector<TensorInfo> awkward_model() {
  std::vector<TensorInfo> tensors{{"scalar", Dtype::kF32, {}}};
  for (const uint64_t size : {0, 7, 8, 31, 32, 33, 8191, 8193}) {
    tensors.push_back({fmt::format("f{}", size), Dtype::kF32, {size}});
    tensors.push_back({fmt::format("b{}", size), Dtype::kBF16, {size}});
  }
  return tensors;
}

std::vector<Trainer> team_of(const std::vector<TensorInfo>& tensors, const LocoOptions& options,
                             unsigned replicas) {
  std::vector<Trainer> team;
  for (unsigned rank = 0; rank < replicas; ++rank)
    team.emplace_back(tensors, options, rank, replicas);
  return team;
}

void run_round(std::span<Trainer> team, uint64_t round) {
  for (size_t segment = 0; segment < team[0].replica.segments().size(); ++segment) {
    Messages messages;
    for (Trainer& trainer : team) messages.push_back(trainer.encode(round, segment));
    for (Trainer& trainer : team) trainer.receive(round, messages, segment);
  }
}

bool same_bits(std::span<const float> one, std::span<const float> other) {
  return std::ranges::equal(std::as_bytes(one), std::as_bytes(other));
}

// `train` moves one trainer's weights before each round.
template <typename Train>
void expect_plain_rounds(std::vector<Trainer> team, const LocoOptions& options, uint64_t rounds,
                         const Train& train) {
  std::vector<PlainTensor> plain;
  for (size_t tensor = 0; tensor < team[0].tensors.size(); ++tensor) {
    plain.emplace_back(team[0].replica.state(tensor).theta, team.size());
  }
  size_t entries = 0;
  for (uint64_t round = 1; round <= rounds; ++round) {
    for (Trainer& trainer : team) train(trainer, round);
    for (size_t tensor = 0; tensor < plain.size(); ++tensor) {
      entries += plain[tensor].round(team, tensor, options);
    }
    run_round(team, round);
    for (size_t rank = 0; rank < team.size(); ++rank) {
      for (size_t tensor = 0; tensor < plain.size(); ++tensor) {
        SCOPED_TRACE(fmt::format("round {}, rank {}, tensor {}", round, rank, tensor));
        const LocoState state = team[rank].replica.state(tensor);
        ASSERT_TRUE(same_bits(state.error, plain[tensor].errors[rank]));
        ASSERT_TRUE(same_bits(state.momentum, plain[tensor].momentum));
        ASSERT_TRUE(same_bits(state.theta, plain[tensor].theta));
        for (size_t i = 0; i < state.theta.size(); ++i) {
          ASSERT_EQ(team[rank].get(tensor, i), plain[tensor].held(team[rank], tensor, i));
        }
      }
    }
  }
  EXPECT_GT(entries, 0U);
}

void train_as_usual(Trainer& trainer, uint64_t /*round*/) { trainer.train(); }

class LocoTarget : public ::testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    codec::cap_simd_target(GetParam());
    ASSERT_EQ(codec::simd_target(), GetParam());
  }
  void TearDown() override { codec::cap_simd_target(usual_); }

 private:
  std::string_view usual_ = codec::simd_target();
};

std::vector<std::string_view> every_target() {
  std::vector<std::string_view> names;
  for (const codec::SimdTarget& target : codec::simd_targets()) names.push_back(target.name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Targets, LocoTarget, ::testing::ValuesIn(every_target()),
                         [](const auto& target) { return std::string(target.param); });

TEST_P(LocoTarget, RoundsMatchPlainCode) {
  for (const LocoOptions& options : kMethods) {
    expect_plain_rounds(team_of(awkward_model(), options, 3), options, 3, train_as_usual);
  }
}

// Moves over 100 octaves need long runs; then nothing moves; then everything is sent.
TEST_P(LocoTarget, ExtremeMovesMatchPlainCode) {
  const std::vector<TensorInfo> tensors{{"f", Dtype::kF32, {700}}, {"b", Dtype::kBF16, {70}}};
  const std::array methods{kPaper, kFloored, LocoOptions{.gain = INFINITY, .value_bits = 23},
                           LocoOptions{.gain = INFINITY, .value_bits = 4, .floor = 0.01F}};
  for (const LocoOptions& options : methods) {
    expect_plain_rounds(team_of(tensors, options, 2), options, 3,
                        [](Trainer& trainer, uint64_t round) {
                          if (round == 1) trainer.train(40, 100);
                          if (round == 3) trainer.train(45, 1);
                        });
  }
}

TEST_P(LocoTarget, DenormalsMatchPlainCode) {
  const LocoOptions options{.gain = INFINITY, .value_bits = 12};
  std::vector<Trainer> team = team_of({{"w", Dtype::kF32, {500}}}, options, 2);
  for (Trainer& trainer : team) std::ranges::fill(trainer.replica.state(0).theta, 0.0F);
  expect_plain_rounds(std::move(team), options, 2, [](Trainer& trainer, uint64_t /*round*/) {
    for (size_t i = 0; i < 500; ++i) {
      trainer.set(0, i, std::ldexp(random_float(trainer.random, -100, 10), -20));
    }
  });
}

// With one replica and no momentum so far, the momentum is what was sent.
TEST_P(LocoTarget, SentPlusKeptIsExactlyS) {
  constexpr size_t kWeights = 9000;
  for (const float threshold : {0.0F, 0.3F, 4.0F}) {
    for (unsigned bits = 1; bits <= 24; ++bits) {
      Trainer trainer({{"w", Dtype::kF32, {kWeights}}},
                      {.gain = 7, .value_bits = bits, .floor = threshold}, 0, 1);
      trainer.train();
      const LocoState state = trainer.replica.state(0);
      Floats s(kWeights);
      for (size_t i = 0; i < kWeights; ++i) {
        state.error[i] = random_float(trainer.random, -12, 12);
        s[i] = state.theta[i] - trainer.get(0, i) + state.error[i];
      }
      run_round({&trainer, 1}, 1);
      for (size_t i = 0; i < kWeights; ++i) {
        ASSERT_EQ(double{state.momentum[i]} + double{state.error[i]}, double{s[i]}) << bits;
      }
      EXPECT_LT(std::ranges::count(state.momentum, 0.0F), ssize(s) * 9 / 10);
    }
  }
}

// One move is sent in many rounds, and then merged. What arrives must average to that move.
TEST_P(LocoTarget, RandomRoundingIsUnbiased) {
  constexpr size_t kWeights = 70;
  constexpr uint64_t kRounds = 3000;
  Trainer trainer({{"w", Dtype::kF32, {kWeights}}}, kUnbiased, 0, 1);
  trainer.train(-10, 3);
  trainer.set(0, 0, trainer.get(0, 0) + 0x1p-6F);  // Above the threshold.
  const LocoState state = trainer.replica.state(0);
  std::vector<double> sums(kWeights);
  size_t entries = 0;
  for (uint64_t round = 1; round <= kRounds; ++round) {
    const LocoMessage sent = trainer.replica.encode(round, 0, trainer.model());
    entries += sent.entries;
    const LocoInput input{LocoContent::kMove, sent.bytes};
    const Bytes mean = trainer.replica.merge(round, 0, {&input, 1}, LocoContent::kMean);
    trainer.replica.take_back(round, 0, {LocoContent::kMean, mean});
    for (size_t i = 0; i < kWeights; ++i) sums[i] += std::exchange(state.error[i], 0);
  }
  EXPECT_LT(entries, kWeights * kRounds / 5);
  double along = 0;
  for (size_t i = 0; i < kWeights; ++i) {
    const double move = state.theta[i] - trainer.get(0, i);
    EXPECT_NEAR(sums[i] / kRounds, move, 0.3 * std::abs(move) + 5e-5) << i;
    along += sums[i] / kRounds / move;
  }
  EXPECT_NEAR(along / kWeights, 1, 0.04);
}

TEST_P(LocoTarget, AFlushSendsNearlyAllThatWasKeptAndOnlyCorrectsTheLastStep) {
  Trainer tuned({{"w", Dtype::kF32, {9000}}}, {.gain = 32, .value_bits = 1, .floor = 6}, 0, 1);
  Trainer dense(tuned.tensors, kDense, 0, 1);
  const Floats start(dense.replica.state(0).theta.begin(), dense.replica.state(0).theta.end());
  for (Trainer* trainer : {&tuned, &dense}) {
    trainer->train(-10);
    run_round({trainer, 1}, 1);
  }
  const auto share_missing = [&] {
    double missing = 0;
    double whole = 0;
    for (size_t i = 0; i < start.size(); ++i) {
      missing += std::pow(tuned.get(0, i) - dense.get(0, i), 2);
      whole += std::pow(start[i] - dense.get(0, i), 2);
    }
    return missing / whole;
  };
  EXPECT_GT(share_missing(), 0.9);
  const Bytes flush = tuned.replica.encode(2, 0, tuned.model(), LocoContent::kFlush).bytes;
  tuned.replica.apply(2, 0, std::array{ByteView(flush)}, tuned.model(), LocoContent::kFlush);
  EXPECT_LT(share_missing(), 0.04);
}

TEST_P(LocoTarget, MessagesAreTheStoredOnes) {
  const fs::path seeds = fs::path(PULSE_TESTS_DIR) / "fuzz/corpus/loco";
  const std::array names{"paper", "dense", "floored", "rounded"};
  for (size_t method = 0; method < kMethods.size(); ++method) {
    const Bytes message = seed_trainer(kMethods[method], 1).encode(1);
    EXPECT_EQ(message, read_file(seeds / names[method], kMiB)) << names[method];
  }
}

TEST(LocoRounds, ManyBlocksMatchPlainCodeOnAnyThreads) {
  const std::vector<TensorInfo> tensors{{"a", Dtype::kF32, {700, 1001}},
                                        {"b", Dtype::kBF16, {400'000}}};
  std::vector<Trainer> team;
  for (const unsigned rank : {0, 1}) {
    LocoOptions options = kFloored;
    options.threads = 1 + 3 * rank;
    team.emplace_back(tensors, options, rank, 2);
  }
  expect_plain_rounds(std::move(team), kFloored, 2, train_as_usual);
}

TEST(LocoRounds, SegmentsCoverEveryWeightOnce) {
  constexpr uint64_t kSegment = LocoReplica::kSegmentWeights;
  const std::vector<TensorInfo> tensors{
      {"a", Dtype::kF32, {5}}, {"b", Dtype::kBF16, {2 * kSegment + 1}}, {"c", Dtype::kF32, {9}}};
  const LocoReplica replica(tensors, kPaper, 0, 1);
  std::vector<uint64_t> covered(tensors.size());
  for (const std::vector<LocoSlice>& segment : replica.segments()) {
    uint64_t weights = 0;
    for (const auto& [tensor, begin, end] : segment) {
      EXPECT_EQ(std::exchange(covered[tensor], end), begin);
      weights += end - begin;
    }
    EXPECT_LE(weights, kSegment);
  }
  EXPECT_THAT(covered, ::testing::ElementsAre(5, 2 * kSegment + 1, 9));
}

TEST(LocoRounds, TheCallersRoundingModeChangesNothing) {
  std::vector<Trainer> usual = team_of(awkward_model(), kFloored, 1);
  std::vector<Trainer> odd = team_of(awkward_model(), kFloored, 1);
  usual[0].train();
  odd[0].train();
  run_round(usual, 1);
  std::fesetround(FE_UPWARD);
  run_round(odd, 1);
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(odd[0].replica.digest(), usual[0].replica.digest());
}

#ifdef __aarch64__
constexpr unsigned kFlushResultsAndInputs = 1 << 24;
unsigned& control_word(std::fenv_t& environment) { return environment.__fpcr; }
#else
constexpr unsigned kFlushResultsAndInputs = 0x8040;
unsigned& control_word(std::fenv_t& environment) { return environment.__mxcsr; }
#endif

TEST(LocoRounds, ACallerThatFlushesDenormalsChangesNothing) {
  const auto digest_under = [](unsigned flags) {
    Trainer trainer({{"w", Dtype::kF32, {100}}}, kDense, 0, 1);
    std::ranges::fill(trainer.replica.state(0).theta, 0.0F);
    for (size_t i = 0; i < 100; ++i) trainer.set(0, i, 0x1p-140F);
    std::fenv_t usual{};
    std::fegetenv(&usual);
    std::fenv_t flushing = usual;
    control_word(flushing) |= flags;
    std::fesetenv(&flushing);
    run_round({&trainer, 1}, 1);
    std::fesetenv(&usual);
    EXPECT_GT(trainer.replica.state(0).theta[0], 0);
    return trainer.replica.digest();
  };
  EXPECT_EQ(digest_under(kFlushResultsAndInputs), digest_under(0));
}

// Small weights are always sent and large ones never, so theta's exponent tells the positions.
TEST(LocoRounds, PositionsThatThetaPredictsAreNearlyFree) {
  constexpr size_t kWeights = 100'000;
  Trainer trainer({{"w", Dtype::kF32, {kWeights}}}, {.value_bits = 1}, 0, 1);
  const std::span<float> theta = trainer.replica.state(0).theta;
  for (size_t i = 0; i < kWeights; ++i) {
    theta[i] = trainer.random() % 2 == 0 ? 0.5F : 0x1p-12F;
    trainer.set(0, i, theta[i] + 0x1p-16F);
  }
  const LocoMessage message = trainer.replica.encode(1, 0, trainer.model());
  EXPECT_EQ(message.entries, static_cast<uint64_t>(std::ranges::count(theta, 0x1p-12F)));
  EXPECT_LT(message.bytes.size(), message.entries / 8 + 600);  // The signs, and little more.
}

}  // namespace
}  // namespace pulse::loco::testing
