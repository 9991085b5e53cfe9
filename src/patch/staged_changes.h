#pragma once

#include <deque>

#include "base/pages.h"
#include "cuda/gpu.h"
#include "patch/change_array.h"
#include "patch/replay.h"

namespace pulse {

// A replay decoded to lists of changes, so that writing it is a bare scatter. The lists are where
// the base is: on the host, or on its GPU.
class StagedChanges {
 public:
  // kWhole is a tensor that is new, dense, of 8-byte elements, or cheaper to write whole: read it
  // from the replay.
  using Kind = Update::Change;

  // A cell's list is in one of the two places. With no base it may be in neither, and is then
  // decoded again.
  struct Cell {
    Range range;
    uint32_t count = 0;
    uint8_t* host = nullptr;
    GpuPointer gpu;
  };

  // Brings lists to one thread. It needs the replay only if that has no base.
  class Reader {
   public:
    explicit Reader(const StagedChanges& staged) : staged_(staged) {}

    // The array lasts until the next call.
    ChangeArray list(const Cell& cell);

   private:
    const StagedChanges& staged_;
    std::optional<Replay::Cursor> cursor_;
    Scratch scratch_;
  };

  // Reads all of the replay and its base, and writes to neither. The lists take at most `budget`,
  // unless that is 0, and no tensor's are larger than the tensor.
  StagedChanges(const Replay& replay, uint64_t budget, const RunOptions& run);

  // Whether most of the changes of a chain of several patches are likely to be past the budget.
  [[nodiscard]] static bool would_overflow(const Chain& chain, uint64_t budget);

  // Without a base there are no old values, and no proof.
  [[nodiscard]] bool has_base() const { return baseless_ == nullptr; }
  [[nodiscard]] const ReplayProof& proof() const { return proof_; }
  [[nodiscard]] Kind kind(size_t tensor) const { return kinds_[tensor]; }
  // Those of a kSparse tensor that start in `range`, in order.
  [[nodiscard]] std::span<const Cell> cells(const Range& range) const;
  [[nodiscard]] SparseChanges changes(const Range& range) const;

 private:
  class Builder;

  LayoutPtr layout_;
  const Replay* baseless_;
  ReplayProof proof_;
  std::vector<Kind> kinds_;
  std::vector<Cell> cells_;
  std::vector<Pages> blocks_;
  std::deque<cuda::Arena> arenas_;
};

}  // namespace pulse
