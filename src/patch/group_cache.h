#pragma once

#include <list>
#include <mutex>

#include "patch/chain.h"

namespace pulse {

// A group that is read and ready to decode.
struct OpenGroup {
  struct Chunk {
    uint64_t position;  // Its offset in all tensors' bytes, laid end to end.
    uint32_t bytes;
    uint32_t number;  // In the group.
  };

  codec::Id codec = codec::Id::kDense;
  PartBytes payload;
  std::unique_ptr<codec::GroupDecoder> decoder;
  std::vector<Chunk> chunks;  // Sorted by position.

  // Null if no chunk starts there.
  [[nodiscard]] const Chunk* chunk_at(uint64_t position) const;
};

// The groups that were used last, within a budget of memory. Threads share one.
class GroupCache {
 public:
  // The budget follows the sizes of the chain's groups, up to a limit.
  explicit GroupCache(const Chain& chain);

  // Whether the budget is enough that a pass through the weights opens each group only about once.
  [[nodiscard]] bool holds_every_link() const { return wanted_ == budget_; }
  std::shared_ptr<const OpenGroup> open(const Link& link, size_t group);
  void clear();

 private:
  struct CachedGroup {
    const GroupEntry* entry = nullptr;
    uint64_t cost = 0;
    std::mutex loading;
    std::shared_ptr<const OpenGroup> group;
  };
  using CachedGroups = std::list<std::shared_ptr<CachedGroup>>;

  std::shared_ptr<CachedGroup> find_or_add(const GroupEntry& entry);

  const uint64_t wanted_;
  const uint64_t budget_;
  std::mutex mutex_;
  CachedGroups newest_first_;
  std::map<const GroupEntry*, CachedGroups::iterator> places_;
  uint64_t cost_ = 0;
};

}  // namespace pulse
