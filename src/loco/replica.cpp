#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/pages.h"
#include "base/parallel.h"
#include "codec/dense.h"
#include "cuda/gpu.h"
#include "loco/arithmetic.h"
#include "loco/message.h"
#include "patch/in_memory.h"
#include "tensor/layout.h"

namespace pulse {
namespace loco {
namespace {

LocoOptions checked_options(LocoOptions options) {
  const auto require = [](bool holds, std::string_view name, std::string_view range, auto value) {
    if (!holds) fail(Code::kInvalidArgument, "{} must be {}, and is {}", name, range, value);
  };
  require(options.gain > 0, "gain", "above 0", options.gain);
  require(options.value_bits >= 1 && options.value_bits <= 24, "value_bits", "from 1 to 24",
          options.value_bits);
  require(options.floor >= 0 && options.floor <= 1000, "floor", "from 0 to 1000", options.floor);
  require(options.outer_lr > 0 && options.outer_lr <= 1000, "outer_lr", "above 0, and at most 1000",
          options.outer_lr);
  require(options.outer_momentum >= 0 && options.outer_momentum < 1, "outer_momentum",
          "at least 0, and under 1", options.outer_momentum);
  if (options.dense) {
    options.gain = INFINITY;
    options.value_bits = 24;
    options.floor = 0;
    options.unbiased = false;
  }
  options.threads = std::min<unsigned>(thread_count(options.threads), kSegmentBlocks);
  return options;
}

Coding coding_of(LocoContent content, const LocoOptions& options) {
  // It leaves about a sixth of s, and costs about 3 bits a weight.
  constexpr Coding kFlush{false, INFINITY, 2, 0.5F, true};
  if (content == LocoContent::kFlush) return kFlush;
  if (content == LocoContent::kMean) {
    return {options.dense, INFINITY, options.value_bits, options.floor * kMeanFloorShare,
            true,          true};
  }
  if (options.unbiased) return {false, INFINITY, options.value_bits, options.floor, true, true};
  return {options.dense, options.gain, options.value_bits, options.floor};
}

uint32_t seed_of(uint64_t round) { return static_cast<uint32_t>(round * kHashFactors[0]); }

uint64_t weight_count(const TensorInfo& tensor) {
  return tensor.bytes() / (dtype_bits(tensor.dtype) / 8);
}

Grid grid_of(std::span<const TensorInfo> tensors) {
  Grid grid;
  std::set<std::string_view> names;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.dtype != Dtype::kF32 && tensor.dtype != Dtype::kBF16) {
      fail(Code::kUnsupported, "{} is {}, and LoCo trains only F32 and BF16 weights",
           quote(tensor.name), dtype_name(tensor.dtype));
    }
    if (!names.insert(tensor.name).second) {
      fail(Code::kInvalidArgument, "two tensors are named {}", quote(tensor.name));
    }
    if (weight_count(tensor) > kMaxWeightBytes / sizeof(float) - grid.size()) {
      fail(Code::kInvalidArgument, "{} makes the model too large", quote(tensor.name));
    }
    grid.add_tensor(weight_count(tensor));
  }
  return grid;
}

template <typename Action>
decltype(auto) about_message(size_t rank, const Action& action) {
  return with_context(fmt::format("the message of replica {}", rank), action);
}

}  // namespace
}  // namespace loco

struct LocoReplica::Impl {
  Impl(std::vector<TensorInfo> tensors, const LocoOptions& given, unsigned own_rank, unsigned count,
       GpuPointer gpu_state)
      : options(loco::checked_options(given)), rank(own_rank), replicas(count) {
    if (rank >= replicas) {
      fail(Code::kInvalidArgument, "there is no replica {} among {}", rank, replicas);
    }
    shape.grid = loco::grid_of(tensors);
    model_crc = loco::model_crc(tensors);
    shape.tensors = std::move(tensors);
    if (gpu_state) {
      state = {.gpu = gpu_state, .owner = gpu_state.gpu->shared_from_this()};
      loco::test_gpu_arithmetic(*gpu_state.gpu);
      arithmetic = loco::gpu_arithmetic(shape, gpu_state);
    } else {
      state.host = pages.emplace(Pages::anonymous(3 * third() * sizeof(float))).bytes().data();
      arithmetic =
          loco::host_arithmetic(shape, reinterpret_cast<float*>(state.host), options.threads);
    }
  }

  [[nodiscard]] uint64_t third() const { return shape.grid.size(); }

  [[nodiscard]] TensorMemory state_at(uint64_t first_float) const {
    const uint64_t offset = first_float * sizeof(float);
    if (state.gpu) return {.gpu = state.gpu + offset};
    return {.host = state.host + offset};
  }

  // The pieces of a segment's theta and momentum, in the order in which they are packed.
  void for_each_shared_chunk(size_t segment,
                             const std::function<void(const TensorMemory&, size_t)>& action) const {
    constexpr uint64_t kChunkFloats = codec::kChunkBytes / sizeof(float);
    check_segment(segment);
    const auto [begin, end] = shape.grid.extent(segment);
    for (const uint64_t array : {uint64_t{0}, third()}) {
      for (uint64_t first = begin; first < end; first += kChunkFloats) {
        action(state_at(array + first), std::min(kChunkFloats, end - first) * sizeof(float));
      }
    }
  }

  [[nodiscard]] loco::Header header_of(uint64_t round, size_t segment, size_t sender,
                                       LocoContent content) const {
    return {model_crc, loco::settings_crc(loco::coding_of(content, options), options, replicas),
            round, segment, sender};
  }

  [[nodiscard]] loco::OpenMessage open(uint64_t round, size_t segment, size_t sender,
                                       const LocoInput& message) const {
    check_segment(segment);
    return loco::open_message(message.bytes, header_of(round, segment, sender, message.content),
                              shape.grid.blocks(segment).size());
  }

  [[nodiscard]] loco::Input input_of(uint64_t round, size_t segment,
                                     const LocoInput& message) const {
    return {loco::coding_of(message.content, options), open(round, segment, 0, message).blocks};
  }

  // By rank, without those that are left out.
  [[nodiscard]] std::vector<std::pair<size_t, loco::Input>> inputs_of(
      uint64_t round, size_t segment, std::span<const ByteView> messages,
      LocoContent content) const {
    if (messages.size() != replicas) {
      fail(Code::kInvalidArgument, "there are {} messages for {} replicas", messages.size(),
           replicas);
    }
    std::vector<size_t> senders;
    for (size_t sender = 0; sender < replicas; ++sender) {
      if (!messages[sender].empty()) senders.push_back(sender);
    }
    if (senders.empty()) fail(Code::kInvalidArgument, "every message is left out");
    std::vector<loco::OpenMessage> opened(senders.size());
    parallel_for(senders.size(), options.threads, [&](unsigned, size_t i) {
      opened[i] = loco::about_message(senders[i], [&] {
        return open(round, segment, senders[i], {content, messages[senders[i]]});
      });
    });
    std::vector<std::pair<size_t, loco::Input>> inputs;
    for (size_t i = 0; i < senders.size(); ++i) {
      if (opened[i].theta != opened[0].theta) {
        fail(Code::kWrongBase, "replicas {} and {} started round {} from different weights",
             senders[0], senders[i], round);
      }
      inputs.emplace_back(senders[i], loco::Input{loco::coding_of(content, options),
                                                  opened[i].blocks, senders[i] == rank});
    }
    return inputs;
  }

  void check_segment(size_t segment) const {
    if (segment >= shape.grid.segments().size()) {
      fail(Code::kInvalidArgument, "there is no segment {} among {}", segment,
           shape.grid.segments().size());
    }
  }

  void check_weights(size_t segment, const LiveModel& weights) const {
    check_segment(segment);
    const auto fits = [&](const LocoSlice& slice) {
      return weights.tensors()[slice.tensor].info == shape.tensors[slice.tensor];
    };
    if (weights.tensors().size() != shape.tensors.size() ||
        !std::ranges::all_of(shape.grid.segments()[segment], fits)) {
      fail(Code::kInvalidArgument, "the weights given are not the replica's tensors");
    }
  }

  const LocoOptions options;
  const unsigned rank;
  const unsigned replicas;
  loco::Shape shape;
  uint64_t model_crc = 0;
  std::optional<Pages> pages;
  TensorMemory state;
  std::unique_ptr<loco::Arithmetic> arithmetic;
};

LocoReplica::LocoReplica(std::vector<TensorInfo> tensors, const LocoOptions& options, unsigned rank,
                         unsigned replicas, GpuPointer gpu_state)
    : impl_(std::make_unique<Impl>(std::move(tensors), options, rank, replicas, gpu_state)) {}
LocoReplica::LocoReplica(LocoReplica&&) noexcept = default;
LocoReplica& LocoReplica::operator=(LocoReplica&&) noexcept = default;
LocoReplica::~LocoReplica() = default;

uint64_t LocoReplica::state_floats(std::span<const TensorInfo> tensors) {
  return 3 * loco::grid_of(tensors).size();
}

uint64_t LocoReplica::state_start(size_t tensor) const {
  const size_t tensors = impl_->shape.tensors.size();
  if (tensor >= tensors) {
    fail(Code::kInvalidArgument, "there is no tensor {} among {}", tensor, tensors);
  }
  return impl_->shape.grid.start(tensor);
}

LocoState LocoReplica::state(size_t tensor) {
  if (impl_->state.gpu) fail(Code::kInvalidArgument, "the state is on a GPU");
  float* theta = reinterpret_cast<float*>(impl_->state.host) + state_start(tensor);
  const uint64_t count = loco::weight_count(impl_->shape.tensors[tensor]);
  return {{theta, count}, {theta + impl_->third(), count}, {theta + 2 * impl_->third(), count}};
}

const std::vector<std::vector<LocoSlice>>& LocoReplica::segments() const {
  return impl_->shape.grid.segments();
}

uint64_t LocoReplica::weights() const {
  uint64_t count = 0;
  for (const TensorInfo& tensor : impl_->shape.tensors) count += loco::weight_count(tensor);
  return count;
}

std::string LocoReplica::digest() const {
  std::vector<LiveTensor> theta;
  for (const TensorInfo& tensor : impl_->shape.tensors) {
    theta.push_back(
        {{tensor.name, Dtype::kF32, tensor.shape}, impl_->state_at(state_start(theta.size()))});
  }
  return pulse::digest(LiveModel(std::move(theta)), {.threads = impl_->options.threads});
}

std::string LocoReplica::shared_checksum() const {
  const LiveTensor both{{"shared", Dtype::kF32, {2 * impl_->third()}}, impl_->state_at(0)};
  return pulse::digest(LiveModel(std::vector{both}), {.threads = impl_->options.threads})
      .substr(0, 16);
}

Bytes LocoReplica::pack(size_t segment) const {
  codec::DenseWriter writer;
  Bytes scratch(codec::kChunkBytes);
  ByteWriter out;
  impl_->for_each_shared_chunk(segment, [&](const TensorMemory& chunk, size_t bytes) {
    out.sized(writer.pack(Dtype::kF32, read_memory(chunk, 0, {scratch.data(), bytes})));
  });
  return out.take();
}

void LocoReplica::unpack(size_t segment, ByteView packed) {
  codec::DenseReader reader;
  Bytes scratch(codec::kChunkBytes);
  ByteReader in(packed, "a copy of LoCo's shared state");
  impl_->for_each_shared_chunk(segment, [&](const TensorMemory& chunk, size_t bytes) {
    const MutableByteView out(chunk.gpu ? scratch.data() : chunk.host, bytes);
    reader.unpack(Dtype::kF32, in.sized(), out);
    if (chunk.gpu) chunk.gpu.gpu->write(chunk.gpu, out);
  });
  in.expect_end();
}

LocoMessage LocoReplica::encode(uint64_t round, size_t segment, const LiveModel& weights,
                                LocoContent content) {
  impl_->check_weights(segment, weights);
  const loco::Encoded found = impl_->arithmetic->encode(
      segment, loco::coding_of(content, impl_->options), loco::seed_of(round), weights);
  if (found.largest >= loco::kMoveLimit) {
    const auto worst = std::bit_cast<float>(found.largest);
    return {.divergence = fmt::format("{} {}", quote(impl_->shape.tensors[found.tensor].name),
                                      std::isfinite(worst) ? fmt::format("has moved by {:g}", worst)
                                                           : "holds a NaN or an infinity")};
  }
  loco::Header header = impl_->header_of(round, segment, impl_->rank, content);
  header.theta = found.theta_crc;
  LocoMessage message = loco::write_message(header, found.blocks);
  message.squares = found.squares;
  return message;
}

void LocoReplica::restart(const LiveModel& weights) {
  for (size_t segment = 0; segment < segments().size(); ++segment) {
    impl_->check_weights(segment, weights);
    impl_->arithmetic->restart(segment, weights);
  }
}

void LocoReplica::check(uint64_t round, size_t segment, std::span<const ByteView> messages,
                        LocoContent content) {
  for (const auto& sent : impl_->inputs_of(round, segment, messages, content)) {
    if (sent.second.is_own) continue;
    loco::about_message(sent.first, [&] { impl_->arithmetic->check(segment, sent.second); });
  }
}

void LocoReplica::apply(uint64_t round, size_t segment, std::span<const ByteView> messages,
                        const LiveModel& weights, LocoContent content) {
  impl_->check_weights(segment, weights);
  std::vector<loco::Input> inputs;
  bool empties_error = false;
  for (auto& sent : impl_->inputs_of(round, segment, messages, content)) {
    if (sent.second.coding.rounds_randomly)
      empties_error |= std::exchange(sent.second.is_own, false);
    inputs.push_back(std::move(sent.second));
  }
  const LocoOptions& options = impl_->options;
  impl_->arithmetic->step(segment, inputs,
                          {static_cast<float>(inputs.size()), options.outer_lr,
                           options.outer_momentum, content == LocoContent::kFlush, false},
                          weights);
  if (empties_error) impl_->arithmetic->restart(segment, weights);
}

void LocoReplica::commit(size_t segment, const LiveModel& weights, LocoContent content) {
  impl_->check_weights(segment, weights);
  const loco::Coding coding = loco::coding_of(content, impl_->options);
  if (coding.rounds_randomly) return impl_->arithmetic->restart(segment, weights);
  impl_->arithmetic->commit(segment, coding, weights);
}

void LocoReplica::take_back(uint64_t round, size_t segment, const LocoInput& message) {
  impl_->arithmetic->take_back(segment, impl_->input_of(round, segment, message));
}

void LocoReplica::check_one(uint64_t round, size_t segment, const LocoInput& message) {
  impl_->arithmetic->check(segment, impl_->input_of(round, segment, message));
}

Bytes LocoReplica::merge(uint64_t round, size_t segment, std::span<const LocoInput> messages,
                         LocoContent content) {
  if (messages.empty()) fail(Code::kInvalidArgument, "there is no message to merge");
  std::vector<loco::Input> inputs;
  for (const LocoInput& message : messages) {
    inputs.push_back(impl_->input_of(round, segment, message));
  }
  return loco::write_message(
             impl_->header_of(round, segment, 0, content),
             impl_->arithmetic->merge(segment, inputs, loco::coding_of(content, impl_->options),
                                      loco::seed_of(round)))
      .bytes;
}

void LocoReplica::step(uint64_t round, size_t segment, const LocoInput& mean,
                       const LiveModel& weights) {
  impl_->check_weights(segment, weights);
  const loco::Input input = impl_->input_of(round, segment, mean);
  impl_->arithmetic->step(segment, {&input, 1},
                          {1, impl_->options.outer_lr, impl_->options.outer_momentum,
                           mean.content == LocoContent::kFlush, true},
                          weights);
}

}  // namespace pulse
