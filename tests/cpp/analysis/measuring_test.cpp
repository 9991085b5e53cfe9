// The parts that read weights. tests/e2e compares their statistics with NumPy's.
#include "analysis/analysis.h"
#include "analysis/float_grid.h"
#include "analysis/layer_kind.h"
#include "analysis/sample.h"
#include "codec/kernels.h"
#include "support/models.h"

namespace pulse::testing {
namespace {

TEST(FloatGrids, RoundToTheNearestAndTiesToEven) {
  for (const FloatGrid& grid : {kBf16Grid, kF16Grid, kE4M3Grid}) {
    for (uint32_t code = 0; code <= grid.top_code; ++code) {
      const double middle = (grid.value_of(code) + grid.value_of(code + 1)) / 2;
      ASSERT_EQ(grid.code_of(grid.value_of(code)), code);
      ASSERT_EQ(grid.code_of(std::nextafter(middle, 0.0)), code);
      ASSERT_EQ(grid.code_of(middle), code + code % 2);
      ASSERT_EQ(grid.code_of(std::nextafter(middle, 1e300)), code + 1);
    }
    EXPECT_EQ(grid.code_of(1e300), grid.top_code + 1);
  }
  EXPECT_EQ(kBf16Grid.value_of(0x3F80), 1);
  EXPECT_EQ(kF16Grid.value_of(kF16Grid.top_code), 65504);
  EXPECT_EQ(kE4M3Grid.value_of(kE4M3Grid.top_code), 448);
}

TEST(FloatGrids, AbsorbExactlyTheStepsThatRoundBack) {
  for (const FloatGrid& grid : {kBf16Grid, kF16Grid, kE4M3Grid}) {
    for (const double step : {3e-6, 0x1p-18, 0x1p-7}) {
      for (uint32_t code = 1; code <= grid.top_code; ++code) {
        const double value = grid.value_of(code);
        const bool stays = value > step && grid.code_of(value - step) == code &&
                           grid.code_of(value + step) == code;
        ASSERT_EQ(grid.absorbs(code, step), stays) << value << ' ' << step;
      }
    }
  }
}

TEST(ExponentCounting, EveryTargetAgreesWithAPlainLoop) {
  for (const Dtype dtype : {Dtype::kBF16, Dtype::kF16, Dtype::kF32, Dtype::kF8E4M3}) {
    const LaneFormat format = lane_format(dtype);
    for (const uint64_t lanes : {0, 1, 63, 64, 65, 40'001}) {
      // All alike fills the vectors' counters; random bits fall outside their window.
      for (const Bytes& bytes :
           {Bytes(lanes * format.bytes, 0xFF), Bytes(lanes * format.bytes),
            random_bytes(lanes * format.bytes, 1), random_tensor({"w", dtype, {lanes}}, 2).data}) {
        codec::ExponentCounts expected{};
        for (size_t at = 0; at < bytes.size(); at += format.bytes) {
          uint32_t lane = 0;
          std::memcpy(&lane, &bytes[at], format.bytes);
          ++expected[(lane >> format.exponent_shift) % (1U << format.exponent_bits)];
        }
        for (const codec::SimdTarget& target : codec::simd_targets()) {
          codec::ExponentCounts found{};
          target.kernels.count_exponents(format, bytes, found);
          ASSERT_EQ(found, expected) << target.name << ' ' << dtype_name(dtype) << ' ' << lanes;
        }
      }
    }
  }
}

TEST(LayerKinds, FollowCommonNames) {
  const std::map<std::string, std::string> kinds = {
      {"model.embed_tokens.weight", "embedding"},
      {"transformer.wte.weight", "embedding"},
      {"model.layers.0.self_attn.q_proj.weight", "attention"},
      {"model.layers.0.self_attn.q_proj.bias", "bias"},
      {"model.layers.0.post_attention_layernorm.weight", "norm"},
      {"model.layers.0.mlp.gate_proj.weight", "mlp"},
      {"model.layers.0.mlp.gate.weight", "router"},
      {"model.layers.0.mlp.experts.3.up_proj.weight", "experts"},
      {"model.layers.0.mlp.up_proj.weight_scale_inv", "scale"},
      {"model.layers.0.mlp.up_proj.lora_A.weight", "adapter"},
      {"lm_head.weight", "head"},
      {"w", "other"}};
  for (const auto& [name, kind] : kinds)
    EXPECT_EQ(layer_kind({name, Dtype::kBF16, {1}}), kind) << name;
}

TEST(GeneratedSamples, HaveTheSparsityAskedFor) {
  for (const double sparsity : {1.0, 0.999, 0.99, 0.8}) {
    const Sample sample = generate_sample(sparsity, 1, {1});
    const Bytes& before = sample.before.at(0).data;
    double changed = 0;
    for (size_t at = 0; at < before.size(); at += 2) {
      changed += load<uint16_t>(&before[at]) != load<uint16_t>(&sample.after[0].data[at]) ? 1 : 0;
    }
    EXPECT_NEAR(2 * changed / static_cast<double>(before.size()), 1 - sparsity,
                0.05 * (1 - sparsity));
  }
}

class TwoCheckpoints : public ::testing::Test {
 protected:
  TwoCheckpoints() {
    const Model model = make_model(2'500'000);
    save_model(model, folder_ / "step-1");
    save_model(stepped(model, 1), folder_ / "step-2");
  }

  [[nodiscard]] StepChange analyze(const RunAnalysisOptions& options,
                                   const RunOptions& run = {}) const {
    return analyze_run(find_checkpoints({folder_.path()}), options, run).stored.steps.at(0);
  }

  TempFolder folder_;
};

TEST_F(TwoCheckpoints, OnlyTheDenseSizeOfALargeModelIsSampled) {
  const StepChange exact = analyze({});
  const StepChange sampled = analyze({.exact_dense_bytes = 1});
  EXPECT_FALSE(exact.dense_estimated);
  EXPECT_TRUE(sampled.dense_estimated);
  for (const Codec codec : kAllCodecs) {
    const uint64_t written =
        diff_files(folder_ / "step-1", folder_ / "step-2", folder_ / "patch", {codec}).bytes;
    EXPECT_EQ(exact.bytes.of(codec), written);
    EXPECT_NEAR(sampled.bytes.of(codec), written, codec == Codec::kDense ? written / 200 : 0);
  }
}

TEST_F(TwoCheckpoints, AnAnalysisCanBeCancelled) {
  const RunOptions run;
  run.cancel.cancel();
  EXPECT_TRUE(fails([&] { (void)analyze({}, run); }, Code::kCancelled));
  EXPECT_TRUE(fails([&] { analyze_weights(folder_ / "step-1", {}, run); }, Code::kCancelled));
  EXPECT_TRUE(fails([&] { plan_sync({ModelSize{7e9}, 0.99}, {50, 1e9}, run); }, Code::kCancelled));
}

TEST(Plans, RefuseWhatCannotBeProjected) {
  const auto refused = [](const PlanModel& model, const Deployment& deployment, const char* cause) {
    return fails([&] { plan_sync(model, deployment); }, Code::kInvalidArgument, cause);
  };
  EXPECT_TRUE(refused({ModelSize{7e9}}, {50, 1e9}, "a size and a sparsity"));
  EXPECT_TRUE(refused({ModelSize{7e9}, 99}, {50, 1e9}, "from 0 to 1"));
  EXPECT_TRUE(refused({ModelSize{7e9}, 0.99}, {0, 1e9}, "step time"));
  EXPECT_TRUE(refused({ModelSize{7e9}, 0.99}, {50, NAN}, "bandwidth"));
}

}  // namespace
}  // namespace pulse::testing
