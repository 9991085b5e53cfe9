// Highway includes this once for each target, and flips the guard in between.
#if defined(PULSE_CODEC_PLANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PULSE_CODEC_PLANES_INL_H
#undef PULSE_CODEC_PLANES_INL_H
#else
#define PULSE_CODEC_PLANES_INL_H
#endif

#include <hwy/highway.h>

#include "codec/words-inl.h"

// Between lanes and byte planes.
HWY_BEFORE_NAMESPACE();
namespace pulse::codec::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
template <typename Lane>
struct RotatedAt {
  const uint8_t* lanes;
  int right;
  HWY_INLINE auto operator()(size_t offset) const {
    constexpr int kBits = 8 * sizeof(Lane);
    const auto vector = load_vector<Lane>(lanes + offset);
    return hn::Or(hn::ShiftRightSame(vector, right),
                  hn::ShiftLeftSame(vector, (kBits - right) % kBits));
  }
};
#endif

template <typename Lane>
void split_lanes(int rotation, ByteView lanes, uint8_t* planes) {
  const size_t count = lanes.size() / sizeof(Lane);
  size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  constexpr int kBits = 8 * sizeof(Lane);
  const ByteTag d;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    for (size_t p = 0; p < sizeof(Lane); ++p) {
      const int right = (static_cast<int>(8 * p) + kBits - rotation) % kBits;
      hn::StoreU(low_bytes<Lane>(RotatedAt<Lane>{lanes.data() + i * sizeof(Lane), right}), d,
                 planes + p * count + i);
    }
  }
#endif
  for (; i < count; ++i) {
    const Lane lane = std::rotl(load_lane<Lane>(lanes.data(), i), rotation);
    for (size_t p = 0; p < sizeof(Lane); ++p)
      planes[p * count + i] = static_cast<uint8_t>(lane >> 8 * p);
  }
}

template <typename Lane>
void join_lanes(int rotation, const uint8_t* const* planes, MutableByteView lanes) {
  const size_t count = lanes.size() / sizeof(Lane);
  size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::Repartition<Lane, ByteTag> d;
  const hn::Rebind<uint8_t, decltype(d)> narrow;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    auto vector = hn::Zero(d);
    for (size_t p = 0; p < sizeof(Lane); ++p) {
      const auto bytes = hn::LoadU(narrow, planes[p] + i);
      if constexpr (sizeof(Lane) == 1) {
        vector = bytes;
      } else {
        vector =
            hn::Or(vector, hn::ShiftLeftSame(hn::PromoteTo(d, bytes), static_cast<int>(8 * p)));
      }
    }
    if (rotation != 0) {
      vector = hn::Or(hn::ShiftRight<1>(vector), hn::ShiftLeft<8 * sizeof(Lane) - 1>(vector));
    }
    hn::StoreU(hn::BitCast(ByteTag(), vector), ByteTag(), lanes.data() + i * sizeof(Lane));
  }
#endif
  for (; i < count; ++i) {
    Lane lane = 0;
    for (size_t p = 0; p < sizeof(Lane); ++p)
      lane |= static_cast<Lane>(Lane{planes[p][i]} << 8 * p);
    store(lanes.data() + i * sizeof(Lane), std::rotr(lane, rotation));
  }
}

using ChangeTag = hn::CappedTag<uint32_t, 16>;

HWY_INLINE void store_byte_at(int shift, hn::Vec<ChangeTag> numbers, uint8_t* to) {
  const hn::Rebind<uint8_t, ChangeTag> bytes;
  // Not TruncateTo, which gives wrong bytes on AVX3_DL in Highway 1.0.3.
  const auto low = hn::And(hn::ShiftRightSame(numbers, shift), hn::Set(ChangeTag(), 0xFF));
  hn::StoreU(hn::DemoteTo(bytes, hn::BitCast(hn::RebindToSigned<ChangeTag>(), low)), bytes, to);
}

template <typename Lane>
void split_changes(int rotation, const ChangeList& changes, ChangePlanes planes) {
  constexpr int kBits = 8 * sizeof(Lane);
  const ChangeTag d;
  const size_t count = changes.count;
  for (size_t p = 0; p < kGapPlanes; ++p) {
    planes[p][0] = static_cast<uint8_t>(changes.lanes[0] >> 8 * p);
  }
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto gaps = hn::Sub(hn::LoadU(d, &changes.lanes[i + 1]),
                              hn::Add(hn::LoadU(d, &changes.lanes[i]), hn::Set(d, 1)));
    for (int p = 0; p < int{kGapPlanes}; ++p) store_byte_at(8 * p, gaps, planes[p] + i + 1);
    const auto values = hn::LoadU(d, &changes.values[i]);
    const auto sign = hn::And(hn::ShiftRight<kBits - 1>(values), hn::Set(d, rotation));
    const auto rotated = hn::Or(hn::ShiftLeftSame(values, rotation), sign);
    for (int p = 0; p < kBits / 8; ++p) {
      store_byte_at(kBits - 8 * (p + 1), rotated, planes[kGapPlanes + p] + i);
    }
  }
}

}  // namespace pulse::codec::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
