#pragma once

#include <cmath>
#include <random>

#include "base/bytes.h"
#include "loco/replica.h"

// A replica with a made-up model, for the tests and the fuzzer. Its numbers are the same
// everywhere.
namespace pulse::loco::testing {

using Floats = std::vector<float>;
using Messages = std::vector<Bytes>;  // One segment's, by rank.

constexpr LocoOptions kPaper{.threads = 1};
constexpr LocoOptions kDense{.dense = true, .threads = 1};
constexpr LocoOptions kFloored{.gain = 32, .value_bits = 1, .floor = 3, .threads = 1};
constexpr LocoOptions kRounded{.gain = 7, .value_bits = 3, .threads = 1};
inline constexpr std::array kMethods{kPaper, kDense, kFloored,
                                     kRounded};  // Those with nothing random.
constexpr LocoOptions kUnbiased{.value_bits = 1, .floor = 4, .threads = 1, .unbiased = true};
inline constexpr std::array kAllMethods{kPaper, kDense, kFloored, kRounded, kUnbiased};

inline float nearest_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rest = bits & 0xFFFF;
  const bool up = rest > 0x8000 || (rest == 0x8000 && (bits & 0x10000) != 0);
  return std::bit_cast<float>(bits - rest + (up ? 0x10000 : 0));
}

// Of either sign, and spread evenly over `octaves` below 2^top.
inline float random_float(std::mt19937& random, int top, unsigned octaves) {
  const auto exponent = static_cast<uint32_t>(126 + top) - random() % octaves;
  return std::bit_cast<float>(static_cast<uint32_t>((random() & 0x807FFFFF) | exponent << 23));
}

struct Trainer {
  Trainer(std::vector<TensorInfo> infos, const LocoOptions& options, unsigned rank,
          unsigned replicas)
      : tensors(std::move(infos)), replica(tensors, options, rank, replicas), random(rank + 1) {
    std::mt19937 same(0);
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      weights.emplace_back(tensors[tensor].bytes());
      const std::span<float> theta = replica.state(tensor).theta;
      for (size_t i = 0; i < theta.size(); ++i) {
        set(tensor, i, random_float(same, 2, 20));
        theta[i] = get(tensor, i);
      }
    }
  }

  [[nodiscard]] size_t width(size_t tensor) const { return dtype_bits(tensors[tensor].dtype) / 8; }

  [[nodiscard]] float get(size_t tensor, size_t i) const {
    const uint8_t* from = &weights[tensor][i * width(tensor)];
    return width(tensor) == 4 ? load<float>(from)
                              : std::bit_cast<float>(uint32_t{load<uint16_t>(from)} << 16);
  }

  void set(size_t tensor, size_t i, float value) {
    uint8_t* to = &weights[tensor][i * width(tensor)];
    if (width(tensor) == 4) {
      store(to, value);
    } else {
      store(to, static_cast<uint16_t>(std::bit_cast<uint32_t>(nearest_bf16(value)) >> 16));
    }
  }

  void train(int top = -15, unsigned octaves = 5) {
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
      for (size_t i = 0; i < weights[tensor].size() / width(tensor); ++i) {
        set(tensor, i, get(tensor, i) + random_float(random, top, octaves));
      }
    }
  }

  LiveModel model() {
    std::vector<LiveTensor> live;
    for (size_t i = 0; i < tensors.size(); ++i) live.push_back({tensors[i], {weights[i].data()}});
    return LiveModel(std::move(live));
  }

  Bytes encode(uint64_t round, size_t segment = 0) {
    return replica.encode(round, segment, model()).bytes;
  }

  void receive(uint64_t round, const Messages& messages, size_t segment = 0) {
    const std::vector<ByteView> views(messages.begin(), messages.end());
    replica.check(round, segment, views);
    replica.apply(round, segment, views, model());
  }

  std::vector<TensorInfo> tensors;
  LocoReplica replica;
  std::mt19937 random;
  std::vector<Bytes> weights;
};

// Going back to one costs far less than a new trainer, with its buffers.
class Snapshot {
 public:
  explicit Snapshot(Trainer& trainer) : weights_(trainer.weights) {
    for (size_t tensor = 0; tensor < weights_.size(); ++tensor) {
      const LocoState state = trainer.replica.state(tensor);
      for (const std::span<float> array : {state.theta, state.momentum, state.error}) {
        arrays_.emplace_back(array, Floats(array.begin(), array.end()));
      }
    }
  }

  void restore(Trainer& trainer) const {
    trainer.weights = weights_;
    for (const auto& [array, saved] : arrays_) std::copy(saved.begin(), saved.end(), array.begin());
  }

 private:
  std::vector<Bytes> weights_;
  std::vector<std::pair<std::span<float>, Floats>> arrays_;
};

// The fuzzer's seeds are the messages that rank 1 of these sends in round 1.
inline Trainer seed_trainer(const LocoOptions& options, unsigned rank) {
  Trainer trainer({{"a", Dtype::kF32, {10, 30}}, {"b", Dtype::kBF16, {70}}}, options, rank, 2);
  trainer.train();
  return trainer;
}

}  // namespace pulse::loco::testing
