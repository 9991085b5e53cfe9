#pragma once

#include "analysis/analysis.h"
#include "codec/kernels.h"

namespace pulse {

// Which sizes of weight changed, and how far. Dtypes with no exponent are left out.
class MoveTally {
 public:
  void add_chunk(Dtype dtype, ByteView before, const codec::ChangeList& changes);
  void add(const MoveTally& more);

  // Both as in ChangeSeries.
  [[nodiscard]] std::vector<SizeChange> by_size() const;
  [[nodiscard]] std::vector<uint64_t> distances() const;

  [[nodiscard]] uint64_t became_non_finite() const { return became_non_finite_; }
  // Of the new weights, if the tally is of one step.
  [[nodiscard]] uint64_t non_finite() const;

 private:
  struct Counts {
    codec::ExponentCounts elements{};
    codec::ExponentCounts changed{};
  };

  std::map<Dtype, Counts> by_dtype_;
  std::array<uint64_t, 32> distances_{};
  uint64_t became_non_finite_ = 0;
  uint64_t stayed_non_finite_ = 0;  // With other bits than before.
};

}  // namespace pulse
