#pragma once

#include <hwy/targets.h>

#include <type_traits>

namespace pulse::codec {

// One target's function in a HWY_DISPATCH_TABLE. Highway's own choice of target is shared with the
// whole process, so it is left alone.
template <typename Table>
auto function_for(const Table& table, [[maybe_unused]] int64_t target) {
  if constexpr (std::extent_v<Table> == 1) {
    return table[0];
  } else {
    hwy::ChosenTarget choice;
    choice.Update(target);
    return table[choice.GetIndex()];
  }
}

}  // namespace pulse::codec
