#include "loco/kernels.h"

#include <map>

#include "codec/dispatch.h"
#include "codec/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "loco/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "loco/arithmetic-inl.h"
#include "loco/coding-inl.h"

namespace pulse::loco::HWY_NAMESPACE {

Kernels list_kernels() {
  return {
      .measure = measure,
      .select = select,
      .add_own = add_own,
      .add = add,
      .largest = largest,
      .round_randomly = round_randomly,
      .cast = cast,
      .step = step,
      .write_tile = write_tile,
      .read_tile = read_tile,
  };
}

}  // namespace pulse::loco::HWY_NAMESPACE

#if HWY_ONCE
namespace pulse::loco {
namespace {

HWY_EXPORT(list_kernels);

}  // namespace

const Kernels& kernels() {
  static const std::map<std::string_view, Kernels> by_name = [] {
    std::map<std::string_view, Kernels> all;
    for (const codec::SimdTarget& target : codec::simd_targets()) {
      all.emplace(target.name, codec::function_for(HWY_DISPATCH_TABLE(list_kernels), target.bit)());
    }
    return all;
  }();
  return by_name.at(codec::simd_target());
}

}  // namespace pulse::loco
#endif
