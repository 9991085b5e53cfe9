#pragma once

#include "loco/grid.h"
#include "loco/kernels.h"

namespace pulse::loco {

// A replica's tensors, and where they lie in its state.
struct Shape {
  std::vector<TensorInfo> tensors;
  Grid grid;

  [[nodiscard]] size_t tensor_of(size_t segment, const Tile& tile) const {
    return grid.segments()[segment][tile.slice].tensor;
  }
  [[nodiscard]] size_t weight_bytes(size_t tensor) const {
    return tensors[tensor].dtype == Dtype::kBF16 ? 2 : 4;
  }
};

// One segment's message, without its envelope.
struct Input {
  Coding coding;
  std::vector<ByteView> blocks;
  // It is what `encode` made of the weights as they are, and is yet to be committed.
  bool is_own = false;
};

struct Encoded {
  std::vector<LocoMessage> blocks;
  uint64_t theta_crc = 0;
  double squares = 0;  // Of the move.
  uint32_t largest =
      0;              // The bits of the largest |s|, among which a NaN is larger than any number.
  size_t tensor = 0;  // The first that has it.

  void note_largest(uint32_t bits, size_t in_tensor) {
    if (bits <= largest) return;
    largest = bits;
    tensor = in_tensor;
  }
};

// All the work that touches every weight of a segment. LocoReplica says what each call means, and
// checks the arguments. Both implementations give the same bits.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  // A weight's random number is the sum of `seed`, its place in the state, and the bits of its
  // tile's sum of squares. The last of those makes replicas round differently from each other.
  virtual Encoded encode(size_t segment, const Coding& coding, uint32_t seed,
                         const LiveModel& weights) = 0;
  // Not for a coding that rounds randomly, which keeps nothing.
  virtual void commit(size_t segment, const Coding& coding, const LiveModel& weights) = 0;
  virtual void restart(size_t segment, const LiveModel& weights) = 0;
  virtual void check(size_t segment, const Input& input) = 0;
  virtual void take_back(size_t segment, const Input& input) = 0;
  // It rounds randomly, whatever the coding says.
  virtual std::vector<LocoMessage> merge(size_t segment, std::span<const Input> inputs,
                                         const Coding& coding, uint32_t seed) = 0;
  virtual void step(size_t segment, std::span<const Input> inputs, const OuterStep& outer,
                    const LiveModel& weights) = 0;
};

// `shape` and `state` must outlive the result.
std::unique_ptr<Arithmetic> host_arithmetic(const Shape& shape, float* state, unsigned threads);
// Throws kUnsupported if the GPU lacks the memory.
std::unique_ptr<Arithmetic> gpu_arithmetic(const Shape& shape, GpuPointer state);
// Runs every kernel on a small model, and throws kUnsupported unless all give the CPU's bits.
void test_gpu_arithmetic(cuda::Gpu& gpu);

}  // namespace pulse::loco
