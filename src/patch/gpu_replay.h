#pragma once

#include "cuda/transfers.h"
#include "patch/replay.h"

namespace pulse {

// Decodes cells of a replay into the queue's window, from its first byte, and returns where each
// is. Their ancestors are on that GPU, and are only read. The host reads the entropy codes; no old
// weight crosses the bus.
std::vector<cuda::Run> replay_on_gpu(cuda::Queue& queue, const Replay& replay,
                                     Replay::Cursor& cursor, std::span<const Range> cells);

// Null unless the tensor has an ancestor that is on a GPU.
GpuPointer ancestor_on_gpu(const Replay& replay, size_t tensor);

}  // namespace pulse
