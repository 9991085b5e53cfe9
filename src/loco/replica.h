#pragma once

#include <memory>

#include "patch/live_model.h"

// This folder is the arithmetic and the messages of PULSELoCo, in which several trainers (replicas)
// average their progress every few steps. Carrying the messages is the caller's job, which
// src/sites does through a store. docs/research/loco.md has the method. Nothing that syncs weights
// depends on this folder.
//
// Theta is the weights that all replicas share. In a round, a replica computes s: how far its own
// weights have moved from theta, plus its error buffer. The gate decides which entries of s to
// send, and the rest stay in the error buffer. grid.h cuts the model into tiles, blocks and
// segments, block.h codes a block, and message.h wraps one segment's blocks. arithmetic.h is the
// work on a segment, which runs on the host or on a GPU.
namespace pulse {

// The defaults are the paper's algorithm.
struct LocoOptions {
  // Sends all of s as plain FP32, as DiLoCo does. The next three then have no effect.
  bool dense = false;
  // An entry is sent only if `gain` times it would change theta's BF16 value. May be infinite.
  float gain = 1;
  // The significant bits of a sent value, from 1 to 24. What rounding removes is kept.
  unsigned value_bits = 24;
  // The least size of a sent value, in root mean squares of the round's local move; 0 for none.
  float floor = 0;
  float outer_lr = 0.7F;
  float outer_momentum = 0.9F;
  unsigned threads = 0;  // 0: the usable cores, up to 16. No result depends on it.
  // Rounds all of s at random, so that what is sent is right on average, and keeps nothing back.
  // `gain` then has no effect, and `floor` multiplies the size of s.
  bool unbiased = false;
};

// What a message holds, which decides how it is coded.
enum class LocoContent : uint8_t {
  kMove,   // What the options let through of s.
  kFlush,  // Nearly all of s, or the mean of such messages, which corrects the last outer step.
  kMean,   // The mean of several moves.
};

// The elements [begin, end) of a tensor.
struct LocoSlice {
  size_t tensor = 0;
  uint64_t begin = 0;
  uint64_t end = 0;
};

struct LocoMessage {
  Bytes bytes;
  uint64_t entries = 0;  // How many weights it has a value for.
  double squares = 0;    // The sum of squares of the local move.
  // Names a tensor with a NaN, an infinity or a move of 2^50 or more. There are then no bytes.
  std::string divergence;
};

// One segment's message, from anyone.
struct LocoInput {
  LocoContent content;
  ByteView bytes;
};

struct LocoState {
  std::span<float> theta;
  std::span<float> momentum;
  std::span<float> error;
};

// The model is handled one segment at a time, so that buffers stay small. Use a replica from one
// thread at a time. Every `weights` is the whole model, with the replica's tensors in their order.
class LocoReplica {
 public:
  static constexpr uint64_t kSegmentWeights = uint64_t{16} << 20;  // At most.

  // Tensors are F32 or BF16, and the same, in the same order, on every replica.
  //
  // With `gpu_state`, the arithmetic runs on that GPU, which must hold the weights too. It points
  // to `state_floats` zeros, which must outlive the replica. Throws kUnsupported if the GPU lacks
  // the memory for its buffers, or if its results differ from the CPU's.
  LocoReplica(std::vector<TensorInfo> tensors, const LocoOptions& options, unsigned rank,
              unsigned replicas, GpuPointer gpu_state = {});
  LocoReplica(LocoReplica&&) noexcept;
  LocoReplica& operator=(LocoReplica&&) noexcept;
  ~LocoReplica();

  // The state is theta, the momentum and the error buffer, each a third of this many floats.
  static uint64_t state_floats(std::span<const TensorInfo> tensors);
  // Where a tensor starts in each third.
  [[nodiscard]] uint64_t state_start(size_t tensor) const;
  // For a state on the host. Valid while the replica lives, and not in a forked child.
  [[nodiscard]] LocoState state(size_t tensor);

  [[nodiscard]] const std::vector<std::vector<LocoSlice>>& segments() const;
  [[nodiscard]] uint64_t weights() const;
  // What `pulse::digest` gives for theta, as F32 tensors.
  [[nodiscard]] std::string digest() const;

  // Changes nothing.
  [[nodiscard]] LocoMessage encode(uint64_t round, size_t segment, const LiveModel& weights,
                                   LocoContent content = LocoContent::kMove);
  // Empties the error buffer, and sets the weights to theta.
  void restart(const LiveModel& weights);

  // A checksum of theta and the momentum, which are all that replicas share, and a lossless copy
  // of them. `unpack` throws kCorrupt, and may by then have changed the segment.
  [[nodiscard]] std::string shared_checksum() const;
  [[nodiscard]] Bytes pack(size_t segment) const;
  void unpack(size_t segment, ByteView packed);

  // ---- A round in which each replica receives every message ----

  // `messages` has every replica's in rank order, and is empty for one that is left out. Decodes
  // them in full, and throws kCorrupt, kUnsupported, kWrongBase (another theta) or kInvalidArgument
  // (another model, other options, or the message of another round, rank or segment).
  void check(uint64_t round, size_t segment, std::span<const ByteView> messages,
             LocoContent content = LocoContent::kMove);
  // Takes the outer step, and overwrites `weights` with the new theta. `weights` must hold what
  // `encode` saw, and `messages` must have passed `check`.
  void apply(uint64_t round, size_t segment, std::span<const ByteView> messages,
             const LiveModel& weights, LocoContent content = LocoContent::kMove);

  // ---- A round in which one replica merges the messages. Each is rank 0 of 1. ----

  // Takes what `encode` made of these weights out of s, keeps the rest as the error buffer, and
  // sets the weights to theta.
  void commit(size_t segment, const LiveModel& weights, LocoContent content);
  // Puts a committed message back into the error buffer. Theta must not have changed since.
  void take_back(uint64_t round, size_t segment, const LocoInput& message);
  // As `check`, but the caller must know that the message was made from this theta.
  void check_one(uint64_t round, size_t segment, const LocoInput& message);
  // The mean of checked messages, rounded at random so that it is small and yet unbiased. The
  // random numbers depend only on the round and the mean, so any replica makes the same bytes.
  [[nodiscard]] Bytes merge(uint64_t round, size_t segment, std::span<const LocoInput> messages,
                            LocoContent content);
  // Takes the outer step with a checked mean, and moves the weights as far as theta moves.
  void step(uint64_t round, size_t segment, const LocoInput& mean, const LiveModel& weights);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace pulse
