#include "patch/group_cache.h"

#include <algorithm>

#include "base/fail.h"

namespace pulse {
namespace {

// Estimates an open group's memory: its payload, its code tables and, under the values codecs,
// every change unpacked.
uint64_t memory_cost(const GroupEntry& entry) {
  constexpr uint64_t kTables = 128 * kKiB;
  constexpr uint64_t kMostUnpacked = 6 * kMiB;
  constexpr uint64_t kUnpackedFactor = 8;
  const bool unpacks = entry.codec != codec::Id::kContext && entry.codec != codec::Id::kDense;
  return entry.bytes + kTables +
         (unpacks ? std::min(kMostUnpacked, entry.bytes * kUnpackedFactor) : 0);
}

constexpr uint64_t kMostCacheBytes = 512 * kMiB;

// Room for the groups that threads are reading in each patch, and for a sharded trainer's groups,
// of which many cover the same tensors.
uint64_t wanted_bytes(const Chain& chain) {
  constexpr uint64_t kGroupsInUse = 3;
  uint64_t wanted = 64 * kMiB;
  for (const Link& link : chain.links()) {
    uint64_t largest = 0;
    for (const Link::Group& group : link.groups) {
      largest = std::max(largest, memory_cost(*group.entry));
    }
    wanted += std::max(kMiB, kGroupsInUse * largest);
  }
  return wanted;
}

std::shared_ptr<const OpenGroup> open_group(const Link& link, const Link::Group& place) {
  const Layout& layout = *link.new_layout;
  auto group = std::make_shared<OpenGroup>();
  std::vector<codec::ChunkShape> shapes;
  for (const Span& span : place.entry->spans) {
    for (uint64_t position = span.begin; position < span.end; position += shapes.back().bytes) {
      const size_t tensor = layout.tensor_at(position);
      const Dtype dtype = layout.tensors()[tensor].dtype;
      const uint64_t offset = position - layout.start(tensor);
      const uint64_t end = std::min(layout.bytes(tensor), span.end - layout.start(tensor));
      if (shapes.size() == codec::kMaxGroupChunks || offset % element_bytes(dtype) != 0) {
        fail(Code::kCorrupt, "a group has too many chunks, or one that splits an element");
      }
      const auto bytes = static_cast<uint32_t>(next_edge(offset, kCellBytes, end) - offset);
      group->chunks.push_back({position, bytes, static_cast<uint32_t>(shapes.size())});
      shapes.push_back({dtype, bytes});
    }
  }
  std::sort(group->chunks.begin(), group->chunks.end(),
            [](const auto& left, const auto& right) { return left.position < right.position; });
  group->codec = place.entry->codec;
  group->payload = link.read_part(place.part, place.offset, place.entry->bytes);
  group->decoder =
      codec::GroupDecoder::make(group->codec, group->payload.view(), std::move(shapes));
  return group;
}

}  // namespace

const OpenGroup::Chunk* OpenGroup::chunk_at(uint64_t position) const {
  const auto found = std::partition_point(
      chunks.begin(), chunks.end(), [&](const Chunk& chunk) { return chunk.position < position; });
  return found != chunks.end() && found->position == position ? &*found : nullptr;
}

GroupCache::GroupCache(const Chain& chain)
    : wanted_(wanted_bytes(chain)), budget_(std::min(wanted_, kMostCacheBytes)) {}

std::shared_ptr<const OpenGroup> GroupCache::open(const Link& link, size_t group) {
  const std::shared_ptr<CachedGroup> cached = find_or_add(*link.groups[group].entry);
  const std::lock_guard lock(cached->loading);
  if (!cached->group) cached->group = open_group(link, link.groups[group]);
  return cached->group;
}

void GroupCache::clear() {
  const std::lock_guard lock(mutex_);
  places_.clear();
  newest_first_.clear();
  cost_ = 0;
}

std::shared_ptr<GroupCache::CachedGroup> GroupCache::find_or_add(const GroupEntry& entry) {
  const std::lock_guard lock(mutex_);
  if (const auto place = places_.find(&entry); place != places_.end()) {
    newest_first_.splice(newest_first_.begin(), newest_first_, place->second);
    return newest_first_.front();
  }
  auto cached = std::make_shared<CachedGroup>();
  cached->entry = &entry;
  cached->cost = memory_cost(entry);
  cost_ += cached->cost;
  while (cost_ > budget_ && !newest_first_.empty()) {
    cost_ -= newest_first_.back()->cost;
    places_.erase(newest_first_.back()->entry);
    newest_first_.pop_back();
  }
  newest_first_.push_front(cached);
  places_[&entry] = newest_first_.begin();
  return cached;
}

}  // namespace pulse
