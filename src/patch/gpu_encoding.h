#pragma once

#include "patch/encoder.h"

namespace pulse {

// Adds a batch from the start of `chunks` to `group`, and returns how many that was. The first is
// on a GPU, which compares and checksums them, so that only their changes cross the bus. `added`
// hears of each in order, and may finish the group. The payloads are those that the host would
// make.
size_t encode_on_gpu(
    std::span<const SegmentChunk> chunks, codec::Id codec, codec::GroupEncoder& group,
    const std::function<void(const SegmentChunk&, const codec::ChunkScan&)>& added);

}  // namespace pulse
