#pragma once

#include <string>

#include "base/bytes.h"

namespace pulse::cuda {

struct Compiled {
  Bytes cubin;
  std::string log;  // With each kernel's registers and spills.
};

// Compiles src/cuda/kernels with the NVRTC library of that name, which needs no GPU. `architecture`
// is 90 for sm_90. Throws kUnsupported, with the compiler's reason.
Compiled compile_kernels(const std::string& nvrtc, int architecture);

// The same code, kept in the user's cache folder, since compiling takes seconds.
Bytes cached_kernels(const std::string& nvrtc, int architecture);

}  // namespace pulse::cuda
