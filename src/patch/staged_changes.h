#pragma once

#include "base/pages.h"
#include "patch/replay.h"

namespace pulse {

// A replay decoded to positions with old and new values, so that writing it is a bare scatter.
class StagedChanges {
 public:
  enum class Kind : uint8_t {
    kUnchanged,
    kSparse,
    kWhole,  // New, dense, of 8-byte elements, or past the budget: read it from the replay.
  };

  // One cell's changes: `count` of Change<Lane>, for the tensor's lane type.
  struct Cell {
    Range range;
    size_t count = 0;
    const uint8_t* changes = nullptr;
  };
  template <typename Lane>
  struct Change {
    uint32_t lane;
    Lane before;
    Lane after;
  };

  // Reads all of the replay and its base, and writes to neither. A `budget` of 0 is 5% of the
  // weights, and at least 128 MiB.
  StagedChanges(const Replay& replay, uint64_t budget, const RunOptions& run);

  // Whether most of the changes of a chain of several patches are likely to be past the budget.
  [[nodiscard]] static bool would_overflow(const Chain& chain, uint64_t budget);

  [[nodiscard]] const ReplayProof& proof() const { return proof_; }
  [[nodiscard]] Kind kind(size_t tensor) const { return kinds_[tensor]; }
  // Those of a kSparse tensor that start in `range`, in order.
  [[nodiscard]] std::span<const Cell> cells(const Range& range) const;

  // Writes the kSparse tensors to `targets`, by tensor, skipping null ones. Returns whether every
  // value that it replaced was the base's.
  bool scatter(std::span<uint8_t* const> targets, unsigned threads) const;

 private:
  LayoutPtr layout_;
  ReplayProof proof_;
  std::vector<Kind> kinds_;
  std::vector<Cell> cells_;
  std::vector<Pages> blocks_;
};

// Calls `action` with a value of the dtype's lane type.
template <typename Action>
decltype(auto) with_lane_type(Dtype dtype, const Action& action) {
  switch (lane_format(dtype).bytes) {
    case 1:
      return action(uint8_t{});
    case 2:
      return action(uint16_t{});
    default:
      return action(uint32_t{});
  }
}

}  // namespace pulse
