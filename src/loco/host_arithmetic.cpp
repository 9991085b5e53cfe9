#include <cfenv>
#include <cmath>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/crc64.h"
#include "loco/arithmetic.h"
#include "loco/block.h"

namespace pulse::loco {
namespace {

// A trainer that flushes denormals to zero would otherwise drift from one that does not. Threads
// inherit the mode of the one that starts them.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  StandardArithmetic(const StandardArithmetic&) = delete;
  StandardArithmetic& operator=(const StandardArithmetic&) = delete;
  ~StandardArithmetic() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_{};
};

// The threshold is sent as the upper 16 bits of an FP32 number.
Gate gate_for(const Coding& coding, const Squares& sums, uint32_t weights) {
  const float squares = coding.floor_is_of_s ? sums.s : sums.move;
  uint32_t threshold = 0;
  if (coding.floor != 0) {
    const auto bits =
        std::bit_cast<uint32_t>(coding.floor * std::sqrt(squares / static_cast<float>(weights)));
    // A tile that has not moved keeps its error as it is.
    threshold =
        squares == 0 ? kUnreachable : std::clamp(bits & 0xFFFF0000, kLeastThreshold, kUnreachable);
  }
  return {coding.gain, threshold, coding.value_bits};
}

// One thread's buffers.
struct ThreadScratch {
  alignas(64) std::array<uint8_t, kTileWeights * sizeof(float)> padded_weights;
  alignas(64) std::array<float, kTileWeights> total;
  alignas(64) std::array<float, kTileWeights> unused;
  BlockWriter writer;
  std::vector<BlockReader> readers;

  void start_reading(std::span<const Input> inputs, const Block& block, size_t index) {
    readers.resize(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      readers[i].start(inputs[i].coding, block, inputs[i].blocks[index]);
    }
    total.fill(0);
  }

  // Padding must stay zero, whatever a message says of it.
  void clear_padding(const Tile& tile) {
    std::fill(total.begin() + tile.weights, total.begin() + tile.padded(), 0.0F);
  }
};

// Works a tile at a time, so that each array passes through the cache once.
class HostArithmetic final : public Arithmetic {
 public:
  HostArithmetic(const Shape& shape, float* state, unsigned threads)
      : shape_(shape),
        theta_(state),
        momentum_(theta_ + shape.grid.size()),
        error_(momentum_ + shape.grid.size()),
        scratch_(threads) {}

  Encoded encode(size_t segment, const Coding& coding, uint32_t seed,
                 const LiveModel& weights) override {
    reach(segment, weights);
    const std::vector<Block>& blocks = shape_.grid.blocks(segment);
    Encoded all{std::vector<LocoMessage>(blocks.size())};
    std::vector<Encoded> found(blocks.size());
    for_each_block(segment, [&](ThreadScratch& scratch, const Block& block, size_t index) {
      Encoded& own = found[index];
      scratch.writer.start(coding);
      for (const Tile& tile : block) {
        const TileInput input = input_of(scratch, segment, tile);
        const Squares squares = simd_->measure(input);
        uint32_t largest = 0;
        if (coding.rounds_randomly) {
          scratch.total.fill(0);
          largest =
              simd_->add_own({INFINITY, 0, 24}, input, scratch.unused.data(), scratch.total.data());
          write_rounded(scratch, tile, coding, seed);
        } else {
          largest = scratch.writer.add(tile, gate_for(coding, squares, tile.weights), input);
        }
        own.note_largest(largest, shape_.tensor_of(segment, tile));
        own.squares += squares.move;
        own.theta_crc = codec::crc64(
            {reinterpret_cast<const uint8_t*>(input.theta), tile.weights * sizeof(float)},
            own.theta_crc);
      }
      all.blocks[index] = scratch.writer.finish();
    });
    for (size_t index = 0; index < blocks.size(); ++index) {
      uint64_t bytes = 0;
      for (const Tile& tile : blocks[index]) bytes += tile.weights * sizeof(float);
      all.theta_crc = codec::crc64_combine(all.theta_crc, found[index].theta_crc, bytes);
      all.squares += found[index].squares;
      all.note_largest(found[index].largest, found[index].tensor);
    }
    return all;
  }

  void commit(size_t segment, const Coding& coding, const LiveModel& weights) override {
    reset_weights(segment, weights, [&](ThreadScratch& scratch, const Tile& tile) {
      const TileInput input = input_of(scratch, segment, tile);
      scratch.total.fill(0);
      simd_->add_own(gate_for(coding, simd_->measure(input), tile.weights), input,
                     error_ + tile.start, scratch.total.data());
    });
  }

  void restart(size_t segment, const LiveModel& weights) override {
    reset_weights(segment, weights, [&](ThreadScratch&, const Tile& tile) {
      std::fill_n(error_ + tile.start, tile.padded(), 0.0F);
    });
  }

  void check(size_t segment, const Input& input) override { read(segment, input, nullptr); }
  void take_back(size_t segment, const Input& input) override { read(segment, input, error_); }

  std::vector<LocoMessage> merge(size_t segment, std::span<const Input> inputs,
                                 const Coding& coding, uint32_t seed) override {
    std::vector<LocoMessage> coded(shape_.grid.blocks(segment).size());
    for_each_block(segment, [&](ThreadScratch& scratch, const Block& block, size_t index) {
      scratch.start_reading(inputs, block, index);
      scratch.writer.start(coding);
      float* mean = scratch.total.data();
      for (const Tile& tile : block) {
        const float* theta = theta_ + tile.start;
        std::fill_n(mean, tile.padded(), 0.0F);
        for (BlockReader& reader : scratch.readers) reader.read(tile, theta, mean);
        scratch.clear_padding(tile);
        for (size_t i = 0; i < tile.padded(); ++i) mean[i] /= static_cast<float>(inputs.size());
        write_rounded(scratch, tile, coding, seed);
      }
      coded[index] = scratch.writer.finish();
    });
    return coded;
  }

  void step(size_t segment, std::span<const Input> inputs, const OuterStep& outer,
            const LiveModel& weights) override {
    reach(segment, weights);
    for_each_block(segment, [&](ThreadScratch& scratch, const Block& block, size_t index) {
      scratch.start_reading(inputs, block, index);
      float* total = scratch.total.data();
      for (const Tile& tile : block) {
        const TileInput input = input_of(scratch, segment, tile);
        for (size_t i = 0; i < inputs.size(); ++i) {
          BlockReader& reader = scratch.readers[i];
          if (!inputs[i].is_own) {
            reader.read(tile, input.theta, total);
            continue;
          }
          // Working the values out again costs less than decoding them.
          const Coding& coding = inputs[i].coding;
          simd_->add_own({coding.gain, reader.next_threshold(), coding.value_bits}, input,
                         error_ + tile.start, total);
        }
        scratch.clear_padding(tile);
        write_tile(scratch, segment, tile, [&](bool is_bf16, uint8_t* out) {
          simd_->step(outer, tile.padded(), total, momentum_ + tile.start, theta_ + tile.start,
                      is_bf16, out);
        });
      }
    });
    write_back(segment, weights);
  }

 private:
  // Rounds the scratch's total at random, and gives it to the scratch's writer.
  void write_rounded(ThreadScratch& scratch, const Tile& tile, const Coding& coding,
                     uint32_t seed) {
    const float* theta = theta_ + tile.start;
    // With theta for the weights there is no move, so s is the total.
    const TileInput input{theta, reinterpret_cast<const uint8_t*>(theta), scratch.total.data(),
                          tile.padded()};
    const Squares squares = simd_->measure(input);
    const Gate gate = gate_for(coding, squares, tile.weights);
    seed += std::bit_cast<uint32_t>(squares.s) + static_cast<uint32_t>(tile.start);
    simd_->round_randomly(gate, seed, tile.padded(), scratch.total.data());
    scratch.writer.add(tile, gate, input);
  }

  // Adds the values to `array`, unless that is null.
  void read(size_t segment, const Input& input, float* array) {
    for_each_block(segment, [&](ThreadScratch& scratch, const Block& block, size_t index) {
      scratch.start_reading({&input, 1}, block, index);
      for (const Tile& tile : block) {
        scratch.readers[0].read(tile, theta_ + tile.start, array ? array + tile.start : nullptr);
      }
      scratch.readers[0].finish();
    });
  }

  // Calls `first` on each tile, and then sets its weights to theta.
  template <typename Action>
  void reset_weights(size_t segment, const LiveModel& weights, const Action& first) {
    reach(segment, weights);
    for_each_block(segment, [&](ThreadScratch& scratch, const Block& block, size_t /*index*/) {
      for (const Tile& tile : block) {
        first(scratch, tile);
        write_tile(scratch, segment, tile, [&](bool is_bf16, uint8_t* out) {
          simd_->cast(theta_ + tile.start, tile.padded(), is_bf16, out);
        });
      }
    });
    write_back(segment, weights);
  }

  // Finds each slice's bytes: in place if the host has them, or else in a copy.
  void reach(size_t segment, const LiveModel& weights) {
    slices_.clear();
    size_t copied = 0;
    for (const auto& [tensor, begin, end] : shape_.grid.segments()[segment]) {
      const TensorMemory& memory = weights.tensors()[tensor].memory;
      const size_t width = shape_.weight_bytes(tensor);
      if (memory.gpu) fail(Code::kInvalidArgument, "weights on a GPU need the state there too");
      if (!memory.access) {
        slices_.emplace_back(memory.host + begin * width, (end - begin) * width);
        continue;
      }
      if (!copies_) copies_ = std::make_unique_for_overwrite<uint8_t[]>(kMostCopiedBytes);
      memory.access->read(begin * width,
                          slices_.emplace_back(&copies_[copied], (end - begin) * width));
      copied += (end - begin) * sizeof(float);
    }
  }

  void write_back(size_t segment, const LiveModel& weights) {
    for (size_t i = 0; i < slices_.size(); ++i) {
      const LocoSlice& slice = shape_.grid.segments()[segment][i];
      if (const auto& access = weights.tensors()[slice.tensor].memory.access) {
        access->write(slice.begin * shape_.weight_bytes(slice.tensor), slices_[i]);
      }
    }
  }

  [[nodiscard]] MutableByteView weights_of(size_t segment, const Tile& tile) const {
    const size_t width = shape_.weight_bytes(shape_.tensor_of(segment, tile));
    return slices_[tile.slice].subspan(tile.in_slice * width, tile.weights * width);
  }

  // The model's weights have no padding, so a tile that needs some is copied.
  TileInput input_of(ThreadScratch& scratch, size_t segment, const Tile& tile) const {
    const MutableByteView own = weights_of(segment, tile);
    const size_t width = own.size() / tile.weights;
    uint8_t* weights = own.data();
    if (tile.weights != tile.padded()) {
      weights = scratch.padded_weights.data();
      std::fill(std::copy(own.begin(), own.end(), weights), weights + tile.padded() * width, 0);
    }
    return {theta_ + tile.start, weights, error_ + tile.start, tile.padded(), width == 2};
  }

  // `write` gets the same padded weights as `input_of` gives.
  template <typename Write>
  void write_tile(ThreadScratch& scratch, size_t segment, const Tile& tile, const Write& write) {
    const MutableByteView own = weights_of(segment, tile);
    const bool is_short = tile.weights != tile.padded();
    write(own.size() / tile.weights == 2, is_short ? scratch.padded_weights.data() : own.data());
    if (is_short) std::copy_n(scratch.padded_weights.data(), own.size(), own.data());
  }

  void for_each_block(size_t segment,
                      const std::function<void(ThreadScratch&, const Block&, size_t)>& action) {
    const StandardArithmetic arithmetic;
    simd_ = &kernels();
    const std::vector<Block>& blocks = shape_.grid.blocks(segment);
    parallel_for(blocks.size(), static_cast<unsigned>(scratch_.size()),
                 [&](unsigned worker, size_t index) {
                   if (!scratch_[worker]) scratch_[worker] = std::make_unique<ThreadScratch>();
                   action(*scratch_[worker], blocks[index], index);
                 });
  }

  static constexpr size_t kMostCopiedBytes = LocoReplica::kSegmentWeights * sizeof(float);

  const Shape& shape_;
  float* const theta_;
  float* const momentum_;
  float* const error_;
  const Kernels* simd_ = nullptr;
  std::vector<std::unique_ptr<ThreadScratch>> scratch_;
  std::vector<MutableByteView> slices_;
  std::unique_ptr<uint8_t[]> copies_;
};

}  // namespace

std::unique_ptr<Arithmetic> host_arithmetic(const Shape& shape, float* state, unsigned threads) {
  return std::make_unique<HostArithmetic>(shape, state, threads);
}

}  // namespace pulse::loco
