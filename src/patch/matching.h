#pragma once

#include <functional>

#include "patch/live_model.h"

// Which of a live model's tensors holds which of a version's. A mismatch throws kInvalidArgument.
namespace pulse {

// A tensor of the model, and the layout's tensor that goes there.
struct Destination {
  size_t live = 0;
  size_t tensor = 0;
  // For an alias that the model does not tie: the destination that has the tensor itself.
  std::optional<size_t> original;
};

struct Destinations {
  std::vector<Destination> all;  // One for each piece of memory that is not empty.
  // By the layout's tensor, the destination that has its bytes; none if it is empty.
  std::vector<std::optional<size_t>> of_tensors;
};

// Each of the layout's tensors needs a place, and each of the model's a value, which a tie can give
// it. Tensors may be tied in the model only if `same` says that their new bytes are.
Destinations match_for_writing(const Layout& layout, const LiveModel& model,
                               const std::function<bool(size_t, size_t)>& same);

// What else the model holds is left for whoever writes it to judge.
std::shared_ptr<const MemoryWeights> match_for_reading(const LayoutPtr& layout,
                                                       const LiveModel& model);

}  // namespace pulse
