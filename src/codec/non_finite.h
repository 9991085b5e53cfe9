#pragma once

#include "codec/codec.h"

// Counts the weights that are NaN or infinite. Each half of a complex number counts as a weight.
namespace pulse::codec {

uint64_t count_non_finite(Dtype dtype, ByteView weights);

NonFiniteChange non_finite_change(Dtype dtype, ByteView before, ByteView after);
// This one reads only the list.
NonFiniteChange non_finite_change(Dtype dtype, const ChangeList& changes);

}  // namespace pulse::codec
