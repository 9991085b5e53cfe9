#pragma once

#include <array>
#include <memory>

#include "codec/lanes.h"

namespace pulse::codec {

// The changes of one chunk, in a list for each class, by ascending rank.
class ClassLists {
 public:
  struct Change {
    uint32_t rank;  // Among the members of its class.
    uint32_t lane;
    uint32_t before;
    uint32_t after;
  };

  // A kernel may read this many changes past a list's end.
  static constexpr size_t kSlack = 64;

  void clear() {
    for (size_t c = 0; c < kClasses; ++c) ends[c] = begin(c);
  }
  // Makes room for that many more changes in every list. Returns the room, and may move `ends`.
  size_t reserve_more(size_t count);

  [[nodiscard]] std::span<const Change> of(size_t lane_class) const {
    return {begin(lane_class), ends[lane_class]};
  }

  std::array<Change*, kClasses> ends{};
  std::array<uint32_t, kClasses> members{};

 private:
  [[nodiscard]] Change* begin(size_t lane_class) const {
    return changes_.get() + lane_class * stride_;
  }
  void grow(size_t room);

  std::unique_ptr<Change[]> changes_;
  size_t room_ = 0;
  size_t stride_ = 0;
};

}  // namespace pulse::codec
