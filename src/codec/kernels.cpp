#include "codec/kernels.h"

#include "codec/crc64.h"
#include "codec/dispatch.h"
#include "codec/gf64.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codec/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codec/exponents-inl.h"
#include "codec/flips-inl.h"
#include "codec/huffman-inl.h"
#include "codec/lists-inl.h"
#include "codec/planes-inl.h"
#include "codec/scan-inl.h"

// Only calls, so that this needs none of the target's instructions.
namespace pulse::codec::HWY_NAMESPACE {

Kernels list_kernels() {
  return {
      .scan =
          [](LaneFormat format, ByteView before, ByteView after, ChangeList& out) {
            return with_lane_type(format.bytes, [&](auto lane) {
              return scan_lanes<decltype(lane), false>(format, 0, before, after, out);
            });
          },
      .scan_by_class =
          [](LaneFormat format, uint32_t window, ByteView before, ByteView after, ChangeList& out) {
            return with_lane_type(format.bytes, [&](auto lane) {
              return scan_lanes<decltype(lane), true>(format, window, before, after, out);
            });
          },
      .index_classes =
          [](LaneFormat format, uint32_t window, ByteView before, ClassIndex& out) {
            return with_lane_type(format.bytes, [&](auto lane) {
              return index_lanes<decltype(lane)>(format, window, before, out);
            });
          },
      .locate = locate,
      .record_changes = record_changes,
      .write_list = write_list,
      .read_list = read_list,
      .crc_of_flips = crc_of_flips,
      .split_planes =
          [](LaneFormat format, ByteView lanes, uint8_t* planes) {
            with_lane_type(format.bytes, [&](auto lane) {
              split_lanes<decltype(lane)>(plane_rotation(format), lanes, planes);
            });
          },
      .join_planes =
          [](LaneFormat format, const uint8_t* const* planes, MutableByteView lanes) {
            with_lane_type(format.bytes, [&](auto lane) {
              join_lanes<decltype(lane)>(plane_rotation(format), planes, lanes);
            });
          },
      .count_exponents =
          [](LaneFormat format, ByteView lanes, ExponentCounts& counts) {
            with_lane_type(format.bytes, [&](auto lane) {
              count_exponents<decltype(lane)>(format, lanes, counts);
            });
          },
      .huffman = huffman::kKernels,
  };
}

}  // namespace pulse::codec::HWY_NAMESPACE

#if HWY_ONCE
namespace pulse::codec {
namespace {

HWY_EXPORT(list_kernels);

}  // namespace

const std::vector<SimdTarget>& simd_targets() {
  static const std::vector<SimdTarget> targets = [] {
    std::vector<SimdTarget> list;
    for (int64_t rest = hwy::SupportedTargets() & HWY_TARGETS; rest != 0; rest &= rest - 1) {
      const int64_t bit = rest & -rest;
      list.push_back(
          {bit, hwy::TargetName(bit), function_for(HWY_DISPATCH_TABLE(list_kernels), bit)()});
    }
    return list;
  }();
  return targets;
}

}  // namespace pulse::codec
#endif
