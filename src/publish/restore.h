#pragma once

#include "holder/mirror.h"
#include "publish/ranks.h"

namespace pulse {

struct MirrorTarget {
  uint64_t version = 0;
  State state;
  // This rank's shards. A publisher that is not sharded needs none.
  std::optional<std::vector<Shard>> shards;
  fs::path seed;  // Where the stream's base may be, if it has one.
};

// Brings every rank's mirror to a version in the stream, so that the next version can be a patch.
// If that version cannot be rebuilt, it warns, and the next will be full. No commit may be running.
void restore_mirror(Mirror& mirror, const MirrorTarget& target, const Stream& stream,
                    const PublisherOptions& options, const Ranks& ranks, const Cancel& cancel);

}  // namespace pulse
