// The closed forms, against the paper's figures and against simulation.
#include <cmath>

#include "analysis/projection.h"
#include "support/testing.h"

namespace pulse::testing {
namespace {

TEST(AdamLimits, FreezeTheSizesThatThePaperGives) {
  const auto frozen_above = [](double beta2) { return adam_limits({1, 0.9, beta2}).bound_size; };
  EXPECT_NEAR(frozen_above(0.999), 2560, 1e-6);
  EXPECT_EQ(std::round(frozen_above(0.99)), 810);
  EXPECT_EQ(std::round(frozen_above(0.95)), 362);
  EXPECT_DOUBLE_EQ(adam_limits({.lr = 3e-6}).critical_size, 7.68e-4);
}

TEST(AdamLimits, ABurstPeaksAtTheTwelfthGradient) {
  const AdamLimits limits = adam_limits({3e-6, 0.9, 0.999});
  EXPECT_NEAR(limits.burst_peak_in_lr, 6.57, 0.005);
  EXPECT_EQ(limits.burst_gradient, 12U);
}

// The paper's experiment, with bias correction: 1e5 gradients of 1e-20, then gradients of 1.
TEST(AdamLimits, AgreeWithARunOfAdam) {
  constexpr int kQuiet = 100'000;
  for (const double beta2 : {0.999, 0.99, 0.95}) {
    double mean = 0;
    double square = 0;
    std::pair<double, uint64_t> peak;
    for (int t = 1; t <= kQuiet + 100; ++t) {
      const double gradient = t <= kQuiet ? 1e-20 : 1;
      mean = 0.9 * mean + 0.1 * gradient;
      square = beta2 * square + (1 - beta2) * gradient * gradient;
      const double step =
          mean / (1 - std::pow(0.9, t)) / std::sqrt(square / (1 - std::pow(beta2, t)));
      if (t > kQuiet && step > peak.first) peak = {step, t - kQuiet};
    }
    const AdamLimits limits = adam_limits({1e-6, 0.9, beta2});
    EXPECT_NEAR(limits.burst_peak_in_lr, peak.first, 1e-9);
    EXPECT_EQ(limits.burst_gradient, peak.second);
    EXPECT_LT(peak.first, limits.bound_in_lr);
  }
}

TEST(AdamLimits, RefuseSettingsThatHaveNoBound) {
  EXPECT_TRUE(fails([] { adam_limits({0}); }, Code::kInvalidArgument, "learning rate"));
  EXPECT_TRUE(fails([] { adam_limits({NAN}); }, Code::kInvalidArgument, "learning rate"));
  EXPECT_TRUE(fails([] { adam_limits({1e-6, 0.99, 0.9}); }, Code::kInvalidArgument, "0.99,0.9"));
  EXPECT_TRUE(fails([] { adam_limits({1e-6, 0.9, 1}); }, Code::kInvalidArgument, "beta2 < 1"));
}

const SyncCost kWholeCopies{.name = "dense", .patch_bytes = 14e9, .anchor_bytes = 14e9};
const SyncCost kPapersPatches{.name = "paper", .patch_bytes = 140e6, .anchor_bytes = 14e9};
const SyncCost kOurPatches{"pulse", Codec::kContext, 50e6, 2, 0.5, 9e9, 20, 10};

TEST(Projections, NeedThePapersBandwidthsForNinetyPercent) {
  const auto needed = [](const SyncCost& cost) {
    return project(cost, {50, 1e9}).bandwidth_for_90;
  };
  EXPECT_NEAR(needed(kWholeCopies), 20e9, 0.2e9);
  EXPECT_NEAR(needed(kPapersPatches), 0.2e9, 0.002e9);
  EXPECT_NEAR(project(kWholeCopies, {50, 20e9}).link_utilisation, 0.9, 0.001);
  EXPECT_NEAR(project(kPapersPatches, {50, 0.2e9}).link_utilisation, 0.9, 0.001);
}

TEST(Projections, MatchAWorkedExample) {
  const Projection found =
      project(kOurPatches, {.step_seconds = 50, .bandwidth = 400e6, .workers = 16});
  EXPECT_DOUBLE_EQ(found.sync_seconds, 2 + 1 + 1 + 0.5);
  EXPECT_DOUBLE_EQ(found.utilisation, 50 / 54.5);
  EXPECT_EQ(found.anchor_every, 180U);
  EXPECT_DOUBLE_EQ(found.upload_bytes_per_step, 100e6);
  EXPECT_DOUBLE_EQ(found.cold_start_seconds, 180 + 179.0 / 2);
  // Version 301 is the oldest kept, and needs the anchor at 180. Those at 0 and 360 stay too.
  EXPECT_DOUBLE_EQ(found.storage_bytes, 3 * 9e9 + 220 * 50e6);
  EXPECT_DOUBLE_EQ(found.egress_bytes, 16 * (9e9 + 400 * 50e6));
  EXPECT_TRUE(found.keeps_up);
}

TEST(Projections, ShareTheStoreAmongWorkersAndTheUploadAmongRanks) {
  const Projection found = project(kOurPatches, {.step_seconds = 50,
                                                 .bandwidth = 400e6,
                                                 .upload_bandwidth = 100e6,
                                                 .store_bandwidth = 400e6,
                                                 .workers = 100,
                                                 .ranks = 4});
  EXPECT_DOUBLE_EQ(found.encode_seconds, 0.5);
  EXPECT_DOUBLE_EQ(found.upload_seconds, 1);
  EXPECT_DOUBLE_EQ(found.download_seconds, 100);
  EXPECT_FALSE(found.keeps_up);
}

TEST(Projections, CountAnchorsAgainstTheUploadLink) {
  Deployment deployment{.step_seconds = 50, .bandwidth = 400e6, .anchor_every = 3};
  EXPECT_FALSE(project(kOurPatches, deployment).keeps_up);
  deployment.anchor_every = 4;
  EXPECT_TRUE(project(kOurPatches, deployment).keeps_up);
}

Projection with_quick_start(const SyncCost& cost, const Deployment& deployment) {
  return project_with_quick_start(cost, deployment, project(kWholeCopies, deployment),
                                  project(kPapersPatches, deployment));
}

TEST(Projections, AnchorOftenEnoughToStartAsSoonAsDenseCopies) {
  // Dense takes 112 s. An anchor takes 72 s, which leaves time for 80 patches of 0.5 s.
  const Projection found = with_quick_start(kOurPatches, {50, 1e9});
  EXPECT_TRUE(found.anchors_by_flag);
  EXPECT_EQ(found.anchor_every, 161U);
  EXPECT_DOUBLE_EQ(found.cold_start_seconds, 112);
  EXPECT_EQ(
      with_quick_start(kOurPatches, {.step_seconds = 50, .bandwidth = 1e9, .anchor_every = 200})
          .anchor_every,
      200U);
}

TEST(Projections, KeepThePublishersRuleWhereMoreAnchorsDoNotPay) {
  const auto by_rule = [](const Deployment& deployment) {
    const Projection found = with_quick_start(kOurPatches, deployment);
    return !found.anchors_by_flag && found.anchor_every == 180U;
  };
  EXPECT_TRUE(by_rule({50, 400e6}));  // It starts soon enough.
  EXPECT_TRUE(by_rule({50, 8e9}));    // Every 17 steps would upload more than the paper's method.
  EXPECT_TRUE(by_rule({50, 100e9}));  // The anchor alone takes too long.
  EXPECT_TRUE(by_rule({50, 4e9, 20e6}));  // Every 41 steps would not fit the upload link.
}

TEST(Projections, ChooseTheSmallPatchOnASlowLinkAndTheQuickOneOnAFastLink) {
  const SyncCost quick{"pulse", Codec::kValuesLz4, 200e6, 1, 0.25, 9e9};
  const auto best_at = [&](double bandwidth) {
    return best_codec({project(quick, {50, bandwidth}), project(kOurPatches, {50, bandwidth})})
        .codec;
  };
  EXPECT_EQ(best_at(100e6), Codec::kContext);
  EXPECT_EQ(best_at(2e9), Codec::kContext);  // Slower, but by under a tenth.
  EXPECT_EQ(best_at(100e9), Codec::kValuesLz4);
}

}  // namespace
}  // namespace pulse::testing
