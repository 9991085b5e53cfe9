// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_BLOCKS_INL_H
#undef PULSE_CODEC_BLOCKS_INL_H
#else
#define PULSE_CODEC_BLOCKS_INL_H
#endif

#include <hwy/highway.h>

#include "codec/kernels.h"

// How a pass walks a chunk, and asks memory for what comes next.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

// Changes are listed a batch of blocks at a time: enough to make the loops long, and still in L1.
constexpr size_t kBatchBlocks = 4;
constexpr size_t kBatchWords = kBatchBlocks * kBlockWords;
constexpr size_t kBatchLanes = kBatchBlocks * kBlockLanes;

// A chunk's blocks. A short last block is padded with zeros, which are of class 0.
template <typename Lane>
class Blocks {
 public:
  static constexpr size_t kBytes = kBlockLanes * sizeof(Lane);

  explicit Blocks(ByteView chunk) : chunk_(chunk) {}

  [[nodiscard]] size_t count() const { return (chunk_.size() + kBytes - 1) / kBytes; }
  // Those after the last tile. The last tile's own padding counts among the members.
  [[nodiscard]] uint32_t spare_lanes() const {
    const size_t padding = count() * kBlockLanes - chunk_.size() / sizeof(Lane);
    return static_cast<uint32_t>(padding - padding % kTileLanes);
  }
  [[nodiscard]] ByteView bytes(size_t first, size_t blocks = 1) const {
    return chunk_.subspan(first * kBytes,
                          std::min(blocks * kBytes, chunk_.size() - first * kBytes));
  }
  // At most a batch.
  const uint8_t* padded(size_t first, size_t blocks = 1) {
    const ByteView real = bytes(first, blocks);
    if (real.size() == blocks * kBytes) return real.data();
    std::fill(std::copy(real.begin(), real.end(), tail_.data()), tail_.data() + blocks * kBytes, 0);
    return tail_.data();
  }

 private:
  ByteView chunk_;
  std::array<uint8_t, kBatchBlocks * kBytes> tail_;
};

// Memory stays busy only if requests for it are spread through all the work on a batch. Past the
// chunk's end they usually reach the next chunk, and are otherwise harmless: they never fault.
template <typename Lane, size_t kStreams>
class Lookahead {
 public:
  explicit Lookahead(std::array<const uint8_t*, kStreams> streams) : streams_(streams) {}

  // Shares among `kSteps` full steps what is due by the end of `blocks` and was not asked for
  // early.
  template <size_t kSteps>
  HWY_INLINE void start(size_t blocks) {
    constexpr size_t kRequests = kSteps * sizeof(Lane);
    const size_t end = blocks * Blocks<Lane>::kBytes + kDistance;
    next_ = std::min(next_, end);
    stride_ = (end - next_ + kRequests - 1) / kRequests;
  }
  // A step of work on vectors of kBytes, which is full at kRowBytes.
  template <size_t kBytes>
  HWY_INLINE void step() {
#pragma GCC unroll 16
    for (size_t i = 0; i < (kBytes * sizeof(Lane) + kRowBytes - 1) / kRowBytes; ++i) {
      request(stride_);
    }
  }
  HWY_INLINE void step_early() { request(kRowBytes); }

 private:
  static constexpr size_t kDistance = 8 * kKiB;

  HWY_INLINE void request(size_t stride) {
    // Only into L2, which can wait for more lines at once than L1 can.
#pragma GCC unroll 2
    for (const uint8_t* stream : streams_) __builtin_prefetch(stream + next_, 0, 2);
    next_ += stride;
  }

  std::array<const uint8_t*, kStreams> streams_;
  size_t next_ = kDistance;
  size_t stride_ = kRowBytes;
};

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
