#pragma once

#include "base/sha256.h"
#include "patch/chain.h"

namespace pulse {

// The SHA-256 of bytes in which each whole block stands as its own SHA-256, so that threads can
// share the work.
class PatchChecksum {
 public:
  static constexpr uint64_t kBlockBytes = kMiB;

  // Of the first `size` bytes of part 0.
  static Hash of(const PartReader& read, uint64_t size, const RunOptions& run);

  explicit PatchChecksum(unsigned threads) : threads_(threads) {}

  void update(ByteView bytes);
  Hash finish();

 private:
  unsigned threads_;
  Sha256 outer_;
  Bytes open_block_;
};

}  // namespace pulse
