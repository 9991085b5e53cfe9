// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_SCAN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_SCAN_INL_H
#undef PULSE_CODEC_SCAN_INL_H
#else
#define PULSE_CODEC_SCAN_INL_H
#endif

#include <hwy/highway.h>

#include "codec/classes-inl.h"
#include "codec/crc64.h"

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

 private:
  ByteView chunk_;
  std::array<uint8_t, kBytes> tail_;
};

// Memory stays busy only if requests for it are spread through all the work on a block. Past the
// chunk's end they usually reach the next chunk, and are otherwise harmless: they never fault.
template <typename Lane, size_t kStreams>
class Lookahead {
 public:
  explicit Lookahead(std::array<const uint8_t*, kStreams> streams) : streams_(streams) {}

  // Shares what `block` should ask for, less what was asked for early, among 64 steps.
  HWY_INLINE void start(size_t block) {
    const size_t end = (block + 1) * kBlockBytes + kDistance;
    next_ = std::min(next_, end);
    stride_ = (end - next_ + kBlockBytes / kLineBytes - 1) / (kBlockBytes / kLineBytes);
  }
  template <size_t kSteps>
  HWY_INLINE void step() {
    for (size_t i = 0; i < kSteps * sizeof(Lane) / 2; ++i) request(stride_);
  }
  HWY_INLINE void step_early() { request(kLineBytes); }

 private:
  static constexpr size_t kLineBytes = 64;
  static constexpr size_t kBlockBytes = Blocks<Lane>::kBytes;
  static constexpr size_t kDistance = 8 * kKiB;

  HWY_INLINE void request(size_t stride) {
    for (const uint8_t* stream : streams_) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(
          reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(stream) + next_));
    }
    next_ += stride;
  }

  std::array<const uint8_t*, kStreams> streams_;
  size_t next_ = kDistance;
  size_t stride_ = kLineBytes;
};

// Walks the clear bits of a block's masks. No branch depends on a word's bits, because one that did
// would be mispredicted at nearly every word.
class ChangedLanes {
 public:
  // `equal` has a word of all ones after the block's.
  HWY_INLINE explicit ChangedLanes(const uint64_t* equal) : equal_(equal) {
    const WordTag d;
    for (size_t i = 0; i < kBlockWords; i += hn::Lanes(d)) {
      std::array<uint8_t, 8> bits{};
      hn::StoreMaskBits(d, hn::Eq(hn::Load(d, equal + i), hn::Set(d, ~uint64_t{0})), bits.data());
      later_words_ ^= uint64_t{bits[0]} << i;
    }
    advance();
  }

  [[nodiscard]] HWY_INLINE bool done() const { return mask_ == 0; }
  [[nodiscard]] HWY_INLINE size_t lane() const { return word_ * kWordLanes + first_set_bit(mask_); }
  HWY_INLINE void advance() {
    const size_t next_word = first_set_bit(later_words_);
    mask_ &= mask_ - 1;
    const uint64_t spent = mask_ == 0 ? ~uint64_t{0} : 0;
    mask_ |= ~equal_[next_word] & spent;
    word_ ^= (word_ ^ next_word) & spent;
    later_words_ &= later_words_ + spent;
  }

 private:
  const uint64_t* equal_;
  uint64_t later_words_ = (uint64_t{2} << kBlockWords) - 1;
  uint64_t mask_ = 0;
  size_t word_ = 0;
};

template <typename Lane, bool kByClass>
uint64_t scan_lanes(LaneFormat format, uint32_t window, ByteView before, ByteView after,
                    ChangeList& out) {
  constexpr size_t kWordBytes = kWordLanes * sizeof(Lane);
  Blocks<Lane> old_blocks(before);
  Blocks<Lane> new_blocks(after);
  Lookahead<Lane, 2> lookahead({before.data(), after.data()});
  std::array<uint8_t, 256> class_by_exponent;
  for (uint32_t e = 0; kByClass && e < class_by_exponent.size(); ++e) {
    class_by_exponent[e] = class_of_exponent(window, e & (exponent_count(format) - 1));
  }
  alignas(64) std::array<uint64_t, kBlockWords + 1> equal;
  equal.back() = ~uint64_t{0};
  alignas(64) ClassPlanes planes;
  ClassBlock classes;
  std::array<uint16_t, kClasses> members;
  ClassCounts changes{};
  // The rank after each class's last change, counted from this block's start modulo 2^32.
  ClassCounts next_rank{};
  size_t count = 0;
  uint64_t crc = 0;
  for (size_t block = 0; block < old_blocks.count(); ++block) {
    const uint8_t* old_lanes = old_blocks.padded(block);
    const uint8_t* new_lanes = new_blocks.padded(block);
    lookahead.start(block);
    for (size_t run = 0; run < kRunWords; ++run) {
      lookahead.template step<kByClass ? 4 : 8>();
      for (size_t k = 0; k < 4; ++k) {
        const size_t word = 4 * run + k;
        const size_t offset = word * kWordBytes;
        mark_equal<Lane>(old_lanes + offset, new_lanes + offset, equal[word]);
        if (kByClass)
          mark_classes<Lane>(format, window, old_lanes + offset, k * kRunWords + run, planes);
      }
    }
    crc = crc64(new_blocks.bytes(block), crc);
    if (kByClass) {
      expand_planes(planes[0], planes[1], classes.low);
      expand_planes(planes[2], planes[3], classes.high);
      for (size_t group = 0; group < 4; ++group) {
        lookahead.template step<8>();
        const uint64_t counts = count_group(classes, group);
        std::memcpy(&members[4 * group], &counts, sizeof(counts));
      }
    }
    for (ChangedLanes changed(equal.data()); !changed.done(); changed.advance(), ++count) {
      lookahead.step_early();
      const size_t lane = changed.lane();
      const uint32_t old_value = load_lane<Lane>(old_lanes, lane);
      const uint32_t new_value = load_lane<Lane>(new_lanes, lane);
      out.lanes[count] = static_cast<uint32_t>(block * kBlockLanes + lane);
      out.values[count] = new_value;
      out.flips[count] = old_value ^ new_value;
      if (kByClass) {
        const uint32_t c = class_by_exponent[old_value >> format.exponent_shift & 255];
        const uint32_t rank = rank_in_block(classes, lane, c);
        // The modulus matters only if `before` is written during the scan, as does the cap below.
        out.gaps[count] = (rank - next_rank[c]) % kChunkBytes | c << ChangeList::kClassShift;
        next_rank[c] = rank + 1;
        ++changes[c];
      }
    }
    for (size_t c = 0; kByClass && c < kClasses; ++c) next_rank[c] -= members[c];
  }
  next_rank[0] += old_blocks.padding_lanes();
  for (size_t c = 0; c < kClasses; ++c)
    out.members_left[c] = std::min<uint32_t>(0 - next_rank[c], kChunkBytes);
  out.changes = changes;
  out.count = count;
  return crc;
}

template <typename Lane>
uint64_t index_lanes(LaneFormat format, uint32_t window, ByteView before, ClassIndex& out) {
  constexpr size_t kWordBytes = kWordLanes * sizeof(Lane);
  Blocks<Lane> blocks(before);
  Lookahead<Lane, 1> lookahead({before.data()});
  alignas(64) ClassPlanes planes;
  ClassCounts members{};
  uint64_t crc = 0;
  for (size_t block = 0; block < blocks.count(); ++block) {
    const uint8_t* lanes = blocks.padded(block);
    lookahead.start(block);
    for (size_t run = 0; run < kRunWords; ++run) {
      lookahead.template step<4>();
      for (size_t k = 0; k < 4; ++k) {
        mark_classes<Lane>(format, window, lanes + (4 * run + k) * kWordBytes, k * kRunWords + run,
                           planes);
      }
    }
    crc = crc64(blocks.bytes(block), crc);
    ClassBlock& classes = out.blocks[block];
    expand_planes(planes[0], planes[1], classes.low);
    expand_planes(planes[2], planes[3], classes.high);
    for (size_t group = 0; group < 4; ++group) {
      lookahead.template step<8>();
      uint64_t counts = count_group(classes, group);
      for (size_t c = 4 * group; c < 4 * group + 4; ++c, counts >>= 16) {
        out.starts[c][block] = static_cast<int32_t>(members[c]);
        members[c] += counts & 0xFFFF;
      }
    }
  }
  for (auto& starts : out.starts) {
    std::fill_n(&starts[blocks.count()], ClassIndex::kSearchWidth, INT32_MAX);
  }
  members[0] -= blocks.padding_lanes();
  out.members = members;
  return crc;
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
