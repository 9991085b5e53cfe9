#pragma once

#include <atomic>

#include "holder/mirror.h"
#include "publish/upload.h"
#include "stream/base_model.h"

// Encodes what a mirror holds as a full copy: dense, or as a patch on the stream's base model.
namespace pulse {

// A base model that this rank can read. Work in the background shares it.
struct OpenBase {
  BaseModel model;
  BaseTable table;
  BaseTensorsPtr tensors;
  mutable std::atomic<bool> has_failed = false;  // It could not be read, or was not the base.
};
using OpenBasePtr = std::shared_ptr<const OpenBase>;

// The size of a full copy in each form, in bytes.
struct CopySizes {
  uint64_t dense = 0;
  uint64_t on_base = 0;
};
// Encodes a few chunks both ways.
CopySizes estimate_sizes(const Mirror::Slots& slots, const OpenBase& base, Codec codec,
                         const RunOptions& run);

// The upload's groups number the tensors in the order of `slots`. `base` is null for a dense copy.
// Returns this rank's message for `check_base_was_read`.
Bytes encode_full_copy(const Mirror::Slots& slots, const OpenBase* base, Codec codec,
                       Upload& upload, const RunOptions& run);

// How many weights differ from the base, and how many are NaN or infinite where the base has a
// finite weight.
struct BaseDifference {
  uint64_t changed = 0;
  uint64_t turned_non_finite = 0;
};
// On the leading rank. Throws kWrongBase unless the bytes that all ranks read from their bases give
// the table's CRCs.
BaseDifference check_base_was_read(const OpenBase& base, const std::vector<Bytes>& messages);

// Stores the table unless it is there and sound. Call it before each record that needs the table.
void store_base_table(Store& store, const OpenBase& base, const Cancel& cancel);

}  // namespace pulse
