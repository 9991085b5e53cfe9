// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_SCAN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_SCAN_INL_H
#undef PULSE_CODEC_SCAN_INL_H
#else
#define PULSE_CODEC_SCAN_INL_H
#endif

#include <hwy/highway.h>

#include "codec/crc64.h"
#include "codec/words-inl.h"

// The passes over a whole chunk, a block at a time so that each byte comes from memory once.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

// A chunk's blocks. A short last block is copied and padded with zeros, which are of class 0.
template <typename Lane>
class Blocks {
 public:
  static constexpr size_t kBytes = kBlockLanes * sizeof(Lane);

  explicit Blocks(ByteView chunk) : chunk_(chunk) {}

  [[nodiscard]] size_t count() const { return (chunk_.size() + kBytes - 1) / kBytes; }
  [[nodiscard]] uint32_t padding_lanes() const {
    return static_cast<uint32_t>(count() * kBlockLanes - chunk_.size() / sizeof(Lane));
  }
  [[nodiscard]] ByteView bytes(size_t block) const {
    return chunk_.subspan(block * kBytes, std::min(kBytes, chunk_.size() - block * kBytes));
  }
  const uint8_t* padded(size_t block) {
    const ByteView real = bytes(block);
    if (real.size() == kBytes) return real.data();
    std::fill(std::copy(real.begin(), real.end(), tail_.begin()), tail_.end(), 0);
    return tail_.data();
  }

  // Asks for part `part` of `kParts` of the block after `block`. Past the end that is usually the
  // next chunk, and otherwise harmless: a prefetch never faults.
  template <size_t kParts>
  HWY_INLINE void prefetch(size_t block, size_t part) const {
    const uintptr_t first = reinterpret_cast<uintptr_t>(chunk_.data()) + (block + 1) * kBytes;
    for (size_t offset = 0; offset < kBytes / kParts; offset += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(first + part * (kBytes / kParts) + offset),
                         0, 2);
    }
  }

 private:
  ByteView chunk_;
  std::array<uint8_t, kBytes> tail_;
};

using WordTag = hn::CappedTag<uint64_t, kBlockWords / 4>;

template <uint32_t kBit>
HWY_INLINE hn::Vec<WordTag> keep_where(hn::Vec<WordTag> mask, const uint64_t* plane) {
  const auto bits = hn::Load(WordTag(), plane);
  return kBit != 0 ? hn::And(bits, mask) : hn::AndNot(bits, mask);
}

template <uint32_t kClass>
HWY_INLINE hn::Vec<WordTag> count_members(const ClassBlock& block, size_t slot) {
  auto mask = hn::Set(WordTag(), ~uint64_t{0});
  mask = keep_where<(kClass & 8)>(mask, &block.planes[3][slot]);
  mask = keep_where<(kClass & 4)>(mask, &block.planes[2][slot]);
  mask = keep_where<(kClass & 2)>(mask, &block.planes[1][slot]);
  mask = keep_where<(kClass & 1)>(mask, &block.planes[0][slot]);
  return hn::PopulationCount(mask);
}

// Fills block.starts from block.planes, and adds the block's members to `members`. Calls
// `between(class)` as it goes.
template <uint32_t kClass = 0, typename Between>
HWY_INLINE void count_classes(ClassBlock& block, ClassCounts& members, const Between& between) {
  constexpr size_t kRun = kBlockWords / 4;
  const WordTag d;
  between(kClass);
  alignas(64) std::array<uint64_t, kRun> quads;  // Each holds the 16-bit counts of four words.
  for (size_t j = 0; j < kRun; j += hn::Lanes(d)) {
    const auto low = hn::Or(count_members<kClass>(block, j),
                            hn::ShiftLeft<16>(count_members<kClass>(block, kRun + j)));
    const auto high = hn::Or(hn::ShiftLeft<32>(count_members<kClass>(block, 2 * kRun + j)),
                             hn::ShiftLeft<48>(count_members<kClass>(block, 3 * kRun + j)));
    hn::Store(hn::Or(low, high), d, &quads[j]);
  }
  uint64_t total = 0;
  for (size_t j = 0; j < kRun; ++j) {
    const uint64_t sums = (quads[j] + total) * 0x0001000100010001;  // Four running sums at once.
    const uint64_t starts = sums - quads[j];
    std::memcpy(&block.starts[kClass][4 * j], &starts, sizeof(starts));
    total = sums >> 48;
  }
  members[kClass] += static_cast<uint32_t>(total);
  if constexpr (kClass + 1 < kClasses) count_classes<kClass + 1>(block, members, between);
}

// Appends the positions of the set bits. It writes four whether they exist or not, because a loop
// that stops at the last one is mispredicted at nearly every word.
HWY_INLINE uint32_t* append_set_bits(uint64_t mask, uint32_t first, uint32_t* out) {
  uint32_t* const end = out + hwy::PopCount(mask);
  do {
    for (int i = 0; i < 4; ++i, mask &= mask - 1) {
      *out++ = first +
               static_cast<uint32_t>(hwy::Num0BitsBelowLS1Bit_Nonzero64(mask | uint64_t{1} << 63));
    }
  } while (mask != 0);
  return end;
}

template <typename Lane, bool kByClass>
uint64_t scan_lanes(LaneFormat format, uint32_t window, ByteView before, ByteView after,
                    ChangeList& out) {
  constexpr size_t kWordBytes = kWordLanes * sizeof(Lane);
  Blocks<Lane> old_blocks(before);
  Blocks<Lane> new_blocks(after);
  ClassBlock classes;
  ClassCounts members{};
  out.changes = {};
  size_t count = 0;
  uint64_t crc = 0;
  for (size_t block = 0; block < old_blocks.count(); ++block) {
    const uint8_t* old_lanes = old_blocks.padded(block);
    const uint8_t* new_lanes = new_blocks.padded(block);
    uint32_t* end = &out.lanes[count];
    std::array<uint64_t, kBlockWords> changed;
    for (size_t word = 0; word < kBlockWords; ++word) {
      old_blocks.template prefetch<kBlockWords>(block, word);
      if (!kByClass) new_blocks.template prefetch<kBlockWords>(block, word);
      const size_t offset = word * kWordBytes;
      mark_changes<Lane>(old_lanes + offset, new_lanes + offset, changed[word]);
      if (kByClass)
        mark_classes<Lane>(format, window, old_lanes + offset, plane_slot(word), classes);
    }
    crc = crc64(new_blocks.bytes(block), crc);
    const ClassCounts earlier = members;
    if (kByClass) {
      count_classes(classes, members,
                    [&](size_t part) { new_blocks.template prefetch<kClasses>(block, part); });
    }
    for (size_t word = 0; word < kBlockWords; ++word) {
      end = append_set_bits(changed[word],
                            static_cast<uint32_t>(block * kBlockLanes + word * kWordLanes), end);
    }
    for (const auto last = static_cast<size_t>(end - out.lanes.data()); count < last; ++count) {
      const size_t lane = out.lanes[count] % kBlockLanes;
      const uint32_t old_value = load_lane<Lane>(old_lanes, lane);
      const uint32_t new_value = load_lane<Lane>(new_lanes, lane);
      out.values[count] = new_value;
      out.flips[count] = old_value ^ new_value;
      if (kByClass) {
        const uint32_t lane_class = class_of(format, window, old_value);
        const size_t word = lane / kWordLanes;
        const uint64_t below = (uint64_t{1} << lane % kWordLanes) - 1;
        out.ranks[count] =
            earlier[lane_class] + classes.starts[lane_class][word] +
            static_cast<uint32_t>(hwy::PopCount(members_of(classes, word, lane_class) & below));
        ++out.changes[lane_class];
      }
    }
  }
  if (kByClass) members[0] -= old_blocks.padding_lanes();
  out.members = members;
  out.count = count;
  return crc;
}

template <typename Lane>
uint64_t index_lanes(LaneFormat format, uint32_t window, ByteView before, ClassIndex& out) {
  Blocks<Lane> blocks(before);
  ClassCounts members{};
  uint64_t crc = 0;
  for (size_t block = 0; block < blocks.count(); ++block) {
    const uint8_t* lanes = blocks.padded(block);
    for (size_t word = 0; word < kBlockWords; ++word) {
      if (word % 2 == 0) blocks.template prefetch<kBlockWords>(block, word / 2);
      mark_classes<Lane>(format, window, lanes + word * kWordLanes * sizeof(Lane), plane_slot(word),
                         out.blocks[block]);
    }
    crc = crc64(blocks.bytes(block), crc);
    for (size_t c = 0; c < kClasses; ++c) out.starts[c][block] = static_cast<int32_t>(members[c]);
    count_classes(out.blocks[block], members, [&](size_t part) {
      blocks.template prefetch<kBlockWords>(block, kClasses + part);
    });
  }
  for (auto& starts : out.starts) {
    std::fill_n(&starts[blocks.count()], ClassIndex::kSearchWidth, INT32_MAX);
  }
  members[0] -= blocks.padding_lanes();
  out.members = members;
  return crc;
}

// The index of the last of `kCount` ascending numbers that is at most `limit`, as the first is.
template <size_t kCount, typename Number>
HWY_INLINE size_t last_at_most(const Number* numbers, uint32_t limit) {
  const hn::CappedTag<Number, kCount> d;
  const auto limits = hn::Set(d, static_cast<Number>(limit));
  size_t above = 0;
  for (size_t i = 0; i < kCount; i += hn::Lanes(d)) {
    above += hn::CountTrue(d, hn::Gt(hn::LoadU(d, numbers + i), limits));
  }
  return kCount - 1 - above;
}

// Three short passes, so that the cache misses of many ranks overlap.
inline void locate(const ClassIndex& index, uint32_t lane_class, std::span<uint32_t> ranks) {
  constexpr size_t kWidth = ClassIndex::kSearchWidth;
  const int32_t* starts = index.starts[lane_class].data();
  size_t first = 0;
  for (uint32_t& rank : ranks) {  // To the block, and the rank within it.
    while (static_cast<uint32_t>(starts[first + kWidth]) <= rank) first += kWidth;
    const size_t block = first + last_at_most<kWidth>(starts + first, rank);
    rank = static_cast<uint32_t>(block * kBlockLanes + rank - starts[block]);
  }
  for (uint32_t& rank : ranks) {  // To the word, and the rank within it.
    const int16_t* words = index.blocks[rank / kBlockLanes].starts[lane_class].data();
    const size_t word = last_at_most<kBlockWords>(words, rank % kBlockLanes);
    rank = static_cast<uint32_t>(rank + word * kWordLanes - words[word]);
  }
  for (uint32_t& rank : ranks) {
    const uint64_t members =
        members_of(index.blocks[rank / kBlockLanes], rank / kWordLanes % kBlockWords, lane_class);
    rank += nth_set_bit(members, rank % kWordLanes) - rank % kWordLanes;
  }
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
