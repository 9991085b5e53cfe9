#pragma once

#include "patch/staged_changes.h"

namespace pulse {

// Staged changes in little memory, for a process that only hands them on to others. A change of a
// BF16 weight takes about 3 bytes, or 5 with its old value, where StagedChanges takes 8.
class PackedChanges {
 public:
  // It keeps no reference to its arguments.
  PackedChanges(const StagedChanges& staged, const Layout& layout, unsigned threads);

  [[nodiscard]] StagedChanges::Kind kind(size_t tensor) const { return tensors_[tensor].kind; }

  // The changes to one cell of a kSparse tensor, in the form of ChangeArray.
  ByteView unpack(const Range& cell, Scratch& scratch) const;

 private:
  struct Cell {
    ByteView packed;
    uint32_t count = 0;
  };
  struct Tensor {
    StagedChanges::Kind kind;
    Dtype dtype;
    std::vector<Cell> cells;  // Empty unless it is kSparse.
  };

  bool has_old_values_;
  std::vector<Tensor> tensors_;
  std::optional<Pages> memory_;
};

}  // namespace pulse
