#include "patch/patch_checksum.h"

#include "base/parallel.h"

namespace pulse {

Hash PatchChecksum::of(const PartReader& read, uint64_t size, const RunOptions& run) {
  std::vector<Hash> blocks(size / kBlockBytes);
  parallel_for(blocks.size(), thread_count(run.threads), [&](unsigned, size_t block) {
    run.cancel.check();
    blocks[block] = sha256(read(0, block * kBlockBytes, kBlockBytes).view());
  });
  run.cancel.check();
  Sha256 outer;
  for (const Hash& block : blocks) outer.update(block);
  outer.update(read(0, blocks.size() * kBlockBytes, size % kBlockBytes).view());
  return outer.finish();
}

void PatchChecksum::update(ByteView bytes) {
  const size_t held = open_block_.size();
  std::vector<Hash> blocks((held + bytes.size()) / kBlockBytes);
  if (!blocks.empty()) {
    parallel_for(blocks.size(), thread_count(threads_), [&](unsigned, size_t block) {
      Sha256 hash;
      if (block == 0) hash.update(open_block_);
      hash.update(block == 0 ? bytes.first(kBlockBytes - held)
                             : bytes.subspan(block * kBlockBytes - held, kBlockBytes));
      blocks[block] = hash.finish();
    });
    for (const Hash& block : blocks) outer_.update(block);
    open_block_.clear();
    bytes = bytes.subspan(blocks.size() * kBlockBytes - held);
  }
  open_block_.insert(open_block_.end(), bytes.begin(), bytes.end());
}

Hash PatchChecksum::finish() {
  outer_.update(open_block_);
  return outer_.finish();
}

}  // namespace pulse
