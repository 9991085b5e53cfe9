#pragma once

#include "checkpoint/checkpoint.h"

// A checkpoint as it is stored, or as it would be served.
namespace pulse {

std::unique_ptr<Checkpoint> open_model(const fs::path& path);
// With `as_bf16`, F32 tensors read as their cast to BF16. Reads give Checkpoint's brief views.
std::unique_ptr<Weights> open_view(const fs::path& path, bool as_bf16);

uint64_t element_count(const Layout& layout, size_t tensor);
std::map<Dtype, uint64_t> elements_by_dtype(const Layout& layout);
// Whether over half of the elements have this dtype.
bool is_mostly(Dtype dtype, const Layout& layout);

// Throws kInvalidArgument if the two have no tensor's name and shape in common.
void check_same_model(const Layout& before, const Layout& after, const std::string& before_name,
                      const std::string& after_name);

}  // namespace pulse
