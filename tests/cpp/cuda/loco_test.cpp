// LoCo's kernels give the host's bytes, on the stand-in for a GPU.
#include "codec/crc64.h"
#include "cuda/gpu.h"
#include "loco/trainer.h"
#include "support/gpus.h"
#include "support/testing.h"

namespace pulse::loco::testing {
namespace {

using pulse::testing::fails;

// A copy of a trainer, whose weights and state are on the GPU.
class GpuTrainer {
 public:
  GpuTrainer(Trainer& host, const LocoOptions& options, unsigned replicas = 1,
             std::shared_ptr<cuda::Gpu> gpu = pulse::testing::open_stand_in())
      : gpu_(std::move(gpu)),
        state_(LocoReplica::state_floats(host.tensors)),
        replica(host.tensors, options, 0, replicas, on_gpu(state_.data())),
        weights(host.weights),
        tensors_(host.tensors) {
    for (size_t segment = 0; segment < replica.segments().size(); ++segment) {
      replica.unpack(segment, host.replica.pack(segment));
    }
  }

  LiveModel model() {
    std::vector<LiveTensor> live;
    for (size_t i = 0; i < weights.size(); ++i) {
      live.push_back({tensors_[i], {.gpu = on_gpu(weights[i].data())}});
    }
    return LiveModel(std::move(live));
  }

  void expect_same_as(Trainer& host) {
    EXPECT_TRUE(weights == host.weights);
    EXPECT_EQ(replica.shared_checksum(), host.replica.shared_checksum());
    EXPECT_EQ(replica.digest(), host.replica.digest());
    for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
      const auto error = std::as_bytes(host.replica.state(tensor).error);
      const float* own = state_.data() + state_.size() / 3 * 2 + replica.state_start(tensor);
      EXPECT_TRUE(std::ranges::equal(error, std::as_bytes(std::span(own, error.size() / 4))));
    }
  }

 private:
  GpuPointer on_gpu(const void* memory) { return {gpu_.get(), stand_in::device_address(memory)}; }

  std::shared_ptr<cuda::Gpu> gpu_;
  Floats state_;

 public:
  LocoReplica replica;
  std::vector<Bytes> weights;

 private:
  std::vector<TensorInfo> tensors_;
};

const std::vector<TensorInfo> kSmallModel{{"scalar", Dtype::kF32, {}},
                                          {"none", Dtype::kF32, {0}},
                                          {"f", Dtype::kF32, {8193}},
                                          {"b", Dtype::kBF16, {33, 31}}};

// Rounds with each kind of call that a site makes, on both sides.
void expect_same_rounds(const std::vector<TensorInfo>& tensors, const LocoOptions& options,
                        const std::function<void(Trainer&)>& train, uint64_t rounds = 3) {
  Trainer host(tensors, options, 0, 1);
  GpuTrainer gpu(host, options);
  for (uint64_t round = 1; round <= rounds; ++round) {
    const LocoContent content = round == 3 ? LocoContent::kFlush : LocoContent::kMove;
    const LocoContent of_mean = round == 3 ? LocoContent::kFlush : LocoContent::kMean;
    train(host);
    gpu.weights = host.weights;
    const LocoMessage sent = host.replica.encode(round, 0, host.model(), content);
    const LocoMessage own = gpu.replica.encode(round, 0, gpu.model(), content);
    ASSERT_TRUE(own.bytes == sent.bytes) << round;
    EXPECT_EQ(std::pair(own.entries, own.squares), std::pair(sent.entries, sent.squares));
    const std::array<LocoInput, 3> three{
        {{content, sent.bytes}, {content, sent.bytes}, {content, sent.bytes}}};
    const std::span inputs = std::span(three).first(rounds == 1 ? 1 : 3);
    const Bytes mean = host.replica.merge(round, 0, inputs, of_mean);
    ASSERT_TRUE(gpu.replica.merge(round, 0, inputs, of_mean) == mean) << round;

    host.replica.commit(0, host.model(), content);
    gpu.replica.commit(0, gpu.model(), content);
    gpu.expect_same_as(host);
    train(host);
    gpu.weights = host.weights;
    for (LocoReplica* replica : {&host.replica, &gpu.replica}) {
      if (round == 2) replica->take_back(round, 0, inputs[0]);
      replica->step(round, 0, {of_mean, mean},
                    replica == &gpu.replica ? gpu.model() : host.model());
    }
    gpu.expect_same_as(host);
  }
  host.replica.restart(host.model());
  gpu.replica.restart(gpu.model());
  gpu.expect_same_as(host);
}

TEST(LocoKernels, RoundsGiveTheHostsBytes) {
  for (const LocoOptions& options : kAllMethods) {
    expect_same_rounds(kSmallModel, options, [](Trainer& trainer) { trainer.train(); });
  }
}

TEST(LocoKernels, MovesOverManyOctavesGiveTheHostsBytes) {
  expect_same_rounds({{"f", Dtype::kF32, {700}}}, {.gain = INFINITY, .value_bits = 23},
                     [](Trainer& trainer) { trainer.train(40, 100); });
}

TEST(LocoKernels, TwoBlocksGiveTheHostsBytes) {
  expect_same_rounds(
      {{"f", Dtype::kF32, {540'001}}}, kFloored, [](Trainer& trainer) { trainer.train(); }, 1);
}

TEST(LocoKernels, ARoundOfAProcessGroupGivesTheHostsBytes) {
  for (const LocoOptions& options : kAllMethods) {
    Trainer host = seed_trainer(options, 0);
    GpuTrainer gpu(host, options, 2);
    const Messages messages{host.encode(1), seed_trainer(options, 1).encode(1)};
    const std::vector<ByteView> views(messages.begin(), messages.end());
    gpu.replica.check(1, 0, views);
    gpu.replica.apply(1, 0, views, gpu.model());
    host.receive(1, messages);
    gpu.expect_same_as(host);
  }
}

TEST(LocoKernels, DamageIsRefusedWhereTheHostRefusesIt) {
  for (const LocoOptions& options : {kFloored, kDense}) {
    Trainer host({{"w", Dtype::kF32, {200}}}, options, 0, 1);
    GpuTrainer gpu(host, options);
    host.train();
    const Bytes whole = host.encode(1);
    size_t refused = 0;
    for (size_t at = 32; at + sizeof(uint64_t) < whole.size(); ++at) {
      Bytes damaged = whole;
      damaged[at] ^= 0x7F;
      const size_t body = damaged.size() - sizeof(uint64_t);
      store(&damaged[body], codec::crc64(ByteView(damaged).first(body)));
      const auto refuses = [&](LocoReplica& replica) -> bool {
        try {
          replica.check_one(1, 0, {LocoContent::kMove, damaged});
          return false;
        } catch (const Error&) {
          return true;
        }
      };
      ASSERT_EQ(refuses(gpu.replica), refuses(host.replica)) << at;
      refused += refuses(host.replica) ? 1 : 0;
    }
    EXPECT_GT(refused, 20U);
  }
}

TEST(LocoKernels, ANanSurvivesAnOuterStepAndIsNamed) {
  Trainer host(kSmallModel, kDense, 0, 1);
  const Bytes sent = host.encode(1);
  const Bytes mean = host.replica.merge(1, 0, {{{LocoContent::kMove, sent}}}, LocoContent::kMean);
  host.set(3, 5, NAN);
  GpuTrainer gpu(host, kDense);
  gpu.replica.step(1, 0, {LocoContent::kMean, mean}, gpu.model());
  EXPECT_THAT(gpu.replica.encode(2, 0, gpu.model()).divergence,
              ::testing::HasSubstr("b' holds a NaN"));
}

TEST(LocoKernels, AGpuWhoseKernelIsWrongIsRefused) {
  Trainer host(kSmallModel, kFloored, 0, 1);
  const std::shared_ptr<cuda::Gpu> gpu = pulse::testing::open_stand_in();
  for (const char* kernel : {"loco_tiles", "loco_write", "loco_read"}) {
    const pulse::testing::GpuFaults faults;
    stand_in_break_kernel(kernel);
    EXPECT_TRUE(fails([&] { GpuTrainer(host, kFloored, 1, gpu); }, Code::kUnsupported)) << kernel;
  }
}

}  // namespace
}  // namespace pulse::loco::testing
