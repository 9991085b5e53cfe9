#pragma once

#include "codec/codec.h"

namespace pulse::codec {

// Two chunks in the host's memory, compared by the processor's kernels.
class HostComparison final : public Comparison {
 public:
  HostComparison(Dtype dtype, ByteView before, ByteView after)
      : format_(lane_format(dtype)), before_(before), after_(after) {}

  uint64_t list_ascending(ChangeList& out) override;
  ByClass list_by_class(ClassLists& out) override;
  ByteView after() override { return after_; }

 private:
  LaneFormat format_;
  ByteView before_;
  ByteView after_;
};

}  // namespace pulse::codec
