#pragma once

#include <algorithm>

#include "loco/trainer.h"
#include "sites/site.h"
#include "stream/faulty_store.h"

// Sites with made-up models, in simulated time.
namespace pulse::loco::testing {

using pulse::testing::FaultyStore;
using pulse::testing::Network;

constexpr Seconds kDeadline{4};
constexpr size_t kMostSites = 8;

// In the order of their public keys, so that a seed fixes whose turn it is. One more is a
// stranger's.
inline const SigningKey& key_of(size_t site) {
  static const std::vector<SigningKey> keys = [] {
    std::vector<SigningKey> made;
    for (size_t i = 0; i <= kMostSites; ++i) made.push_back(SigningKey::generate());
    std::ranges::sort(made, {}, [](const SigningKey& key) { return key.public_key().bytes; });
    return made;
  }();
  return keys.at(site);
}

inline std::vector<PublicKey> public_keys(size_t sites) {
  std::vector<PublicKey> keys;
  for (size_t site = 0; site < sites; ++site) keys.push_back(key_of(site).public_key());
  return keys;
}

struct RunPlan {
  size_t sites = 3;
  LocoOptions method = kFloored;
  unsigned quorum = 1;
  double anchor_backlog = 1e9;
  Seconds timeout{2000};
};

// What a site's disk holds.
struct SiteCheckpoint {
  std::vector<Bytes> weights;
  std::vector<Floats> buffers;
  sites::SiteState state;
};

// One process of a site.
struct SimulatedSite {
  SimulatedSite(Network& network, const RunPlan& plan, size_t number)
      : trainer({{"a", Dtype::kF32, {90}}, {"b", Dtype::kBF16, {30}}}, plan.method, 0, 1),
        trusted(public_keys(plan.sites)),
        site(trainer.replica,
             {.access = {.store = std::make_shared<FaultyStore>(network),
                         .transfers = 1,
                         .retry_delays = {Seconds(0), Seconds(0), Seconds(0), Seconds(0)},
                         .deferred = true,
                         .timer = std::shared_ptr<Timer>(&network.scheduler, [](Timer*) {})},
              .key = key_of(number),
              .trust = [this] { return trusted; },
              .terms = {{"floor", std::to_string(plan.method.floor)}},
              .quorum = plan.quorum,
              .deadline = kDeadline,
              .timeout = plan.timeout,
              .anchor_backlog = plan.anchor_backlog,
              .observer = {
                  .on_warning = [this](const std::string& line) { warnings += line + "\n"; }}}) {
    trainer.random.seed(static_cast<uint32_t>(network.scheduler.below(1 << 30)));
  }

  void join(const SiteCheckpoint* saved = nullptr) {
    if (saved != nullptr) {
      trainer.weights = saved->weights;
      auto values = saved->buffers.begin();
      for (const std::span<float> array : buffers()) std::ranges::copy(*values++, array.begin());
    }
    site.join(saved != nullptr ? std::optional(saved->state) : std::nullopt, {});
    catch_up();
    site.announce({});
  }

  void catch_up() { site.catch_up(site.newest_round({}), trainer.model(), {}); }

  void send(LocoContent content = LocoContent::kMove) {
    catch_up();
    site.send(site.round() + 1, content, trainer.model());
  }

  sites::RoundReport finish() { return site.finish(trainer.model(), {}); }

  sites::RoundReport sync(LocoContent content = LocoContent::kMove) {
    send(content);
    const sites::RoundReport report = finish();
    site.wait_for_upkeep({});
    return report;
  }

  SiteCheckpoint save() {
    SiteCheckpoint saved{trainer.weights, {}, site.state()};
    for (const std::span<float> array : buffers()) {
      saved.buffers.emplace_back(array.begin(), array.end());
    }
    return saved;
  }

  std::vector<std::span<float>> buffers() {
    std::vector<std::span<float>> arrays;
    for (size_t tensor = 0; tensor < trainer.tensors.size(); ++tensor) {
      const LocoState state = trainer.replica.state(tensor);
      arrays.insert(arrays.end(), {state.theta, state.momentum, state.error});
    }
    return arrays;
  }

  // As if the site had loaded another checkpoint than the run began with.
  void start_elsewhere() {
    trainer.train();
    trainer.replica.state(0).theta[0] = 0.25F;
  }

  bool holds_theta() {
    for (size_t tensor = 0; tensor < trainer.tensors.size(); ++tensor) {
      const std::span<const float> theta = trainer.replica.state(tensor).theta;
      for (size_t i = 0; i < theta.size(); ++i) {
        const float held = trainer.width(tensor) == 2 ? nearest_bf16(theta[i]) : theta[i];
        if (trainer.get(tensor, i) != held) return false;
      }
    }
    return true;
  }

  Trainer trainer;
  std::vector<PublicKey> trusted;
  std::string warnings;
  sites::Site site;
};

inline std::vector<std::string> keys_under(Network& network, const std::string& prefix) {
  std::vector<std::string> keys;
  for (StoredObject& object : network.store->list(prefix, {})) keys.push_back(object.key);
  return keys;
}

}  // namespace pulse::loco::testing
