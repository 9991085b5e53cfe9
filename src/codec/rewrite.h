#pragma once

#include <optional>

#include "codec/codec.h"

namespace pulse::codec {

// How many elements differ, if so many lanes are replaced that the chunk goes in dense with no
// trial of a list: listing every lane takes several times as long, and saves little or nothing.
std::optional<uint32_t> rewritten_elements(Dtype dtype, ByteView before, ByteView after);
// The same answer, from counts that were made elsewhere.
std::optional<uint32_t> rewritten_elements(ChunkShape shape, const Differences& differences);

}  // namespace pulse::codec
