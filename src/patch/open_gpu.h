#pragma once

#include "cuda/gpu.h"
#include "pulse/observer.h"

namespace pulse {

// A GPU whose kernels can be trusted: at its first use they are built, and compared with the CPU's
// on a small input. Null, with a warning that says why, if they cannot be or differ, or if it has
// no memory to spare at present. Callers share one for as long as any holds it.
std::shared_ptr<cuda::Gpu> open_gpu(const cuda::Libraries& libraries, int ordinal,
                                    const Observer& observer);

}  // namespace pulse
