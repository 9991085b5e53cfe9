#pragma once

#include "stream/history.h"

// Readers cannot report damage, so the writer looks for it and answers with an anchor.
namespace pulse {

// Each says what is wrong, if anything. A store that fails or refuses shows nothing.

// Reads a patch of ordinary size back, and lists a larger one.
std::optional<std::string> scrub_patch(const Stream& stream, const Manifest& manifest,
                                       const Cancel& cancel);
// Lists the anchor or full copy of a version.
std::optional<std::string> scrub_full_copy(History& history, uint64_t version);

}  // namespace pulse
