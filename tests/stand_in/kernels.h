#pragma once

#include <cstdint>
#include <string_view>

namespace stand_in {

struct Kernel {
  std::string_view name;
  void (*run)(void* launch);
  uint32_t threads;  // Its launch bound.
};

// Null if there is none of that name.
const Kernel* find_kernel(std::string_view name);

}  // namespace stand_in
