#pragma once

#include <optional>

#include "codec/lanes.h"

namespace pulse::codec {

// How many elements differ, if so many lanes are replaced that the chunk goes in dense with no
// trial of a list: listing every lane takes several times as long, and saves little or nothing.
std::optional<uint32_t> rewritten_elements(Dtype dtype, ByteView before, ByteView after);

}  // namespace pulse::codec
