#pragma once

#include "pulse/publisher.h"
#include "tensor/weights.h"

namespace pulse {

// The checkpoint as it would be if it had been saved in another dtype: the same files, with new
// headers, and that dtype in config.json. Reads must be of whole elements. Throws kInvalidArgument
// for a dtype that is not a float of 16 or 32 bits.
std::shared_ptr<const Weights> cast_checkpoint(std::shared_ptr<const Weights> checkpoint,
                                               const Cast& cast);

// Throws kInvalidArgument if a pattern of `cast.keep` matches no tensor, as a mistyped one does.
void check_kept_names(const Layout& layout, const Cast& cast);

// Takes PyTorch's names and those of safetensors, as "bfloat16" or "BF16". Empty for any dtype that
// `cast_checkpoint` refuses.
std::optional<Dtype> parse_cast_dtype(std::string_view name);

}  // namespace pulse
