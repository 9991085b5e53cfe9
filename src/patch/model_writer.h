#pragma once

#include "patch/decoded.h"
#include "patch/matching.h"
#include "patch/scatter_plan.h"

namespace pulse {

// Writes decoded weights into a model in memory, and checks every byte of it against their
// checksums. A tensor that differs is written whole if its new bytes can be had, and else the model
// is refused.
//
// A tensor in the host's memory is checked ahead, by what its CRC will be, so that the pause is
// only a scatter. Any other is checked after it is written: a GPU does that in milliseconds, and an
// engine may have put its memory to sleep until then.
class ModelWriter {
 public:
  // Does all that can be done before the pause, and writes nothing. Throws kInvalidArgument if the
  // model does not fit. `digest` is that of the new weights, which outlive this. What `earlier`
  // found of the same memory is not checked again.
  ModelWriter(const Decoded& decoded, const Hash& digest, LiveModelPtr model, const RunOptions& run,
              const ModelWriter* earlier = nullptr);

  [[nodiscard]] const LiveModelPtr& model() const { return model_; }

  // Nobody may use the model meanwhile. With `check_again`, what was checked ahead is checked after
  // too. Throws kWrongBase for a model that is refused: before any write, if that was known ahead.
  void write(bool check_again) const;

 private:
  using Crcs = std::vector<std::optional<uint64_t>>;  // By destination.

  [[nodiscard]] const TensorMemory& memory_of(size_t destination) const;
  [[nodiscard]] std::string name_of(size_t destination) const;
  [[nodiscard]] uint64_t bytes_of(size_t destination) const;
  [[nodiscard]] bool can_rewrite(size_t destination) const;
  [[nodiscard]] std::optional<uint64_t> known_ahead(size_t destination,
                                                    const ModelWriter* earlier) const;
  [[nodiscard]] bool has_digest(const Crcs& crcs) const;
  [[nodiscard]] bool differs(size_t destination, const Crcs& crcs) const;

  void foresee(const std::vector<size_t>& unknown, const RunOptions& run);
  void judge_ahead();
  void write_whole(const std::vector<size_t>& destinations, bool copies) const;
  void measure(const std::vector<size_t>& destinations, Crcs& crcs) const;
  [[nodiscard]] bool write_and_check(bool copies, bool check_all, Crcs& crcs) const;
  [[nodiscard]] bool copies_may_overlap() const;
  void check_at_last(Crcs& crcs) const;
  void warn_of(const std::vector<size_t>& wrong) const;

  const Decoded& decoded_;
  Hash digest_;
  LiveModelPtr model_;
  RunOptions run_;
  Destinations destinations_;
  Crcs foreseen_;  // What each will have once it is scattered, where that is known.
  std::vector<bool> whole_;
  std::optional<std::string> refusal_;
  std::optional<ScatterPlan> scatter_;
};

}  // namespace pulse
