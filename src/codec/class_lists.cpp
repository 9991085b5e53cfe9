#include "codec/class_lists.h"

namespace pulse::codec {

size_t ClassLists::reserve_more(size_t count) {
  size_t longest = 0;
  for (size_t c = 0; c < kClasses; ++c) longest = std::max(longest, of(c).size());
  if (longest + count > room_) grow(2 * longest + count + count / 2);
  return room_ - longest;
}

void ClassLists::grow(size_t room) {
  // Lists that began a whole number of pages apart would fight for the same few cache lines.
  constexpr size_t kPageChanges = 4 * kKiB / sizeof(Change);
  constexpr size_t kStagger = kPageChanges / kClasses;
  const size_t stride = ((room + kSlack) / kPageChanges + 1) * kPageChanges + kStagger;
  // Not zeroed, so that the pages which a list never reaches are never touched.
  auto changes = std::make_unique_for_overwrite<Change[]>(kClasses * stride);
  for (size_t c = 0; c < kClasses; ++c) {
    ends[c] = std::copy(begin(c), ends[c], &changes[c * stride]);
  }
  changes_ = std::move(changes);
  room_ = room;
  stride_ = stride;
}

}  // namespace pulse::codec
