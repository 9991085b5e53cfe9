#pragma once

#include "holder/mirror.h"
#include "pulse/publisher.h"
#include "receive/journey.h"

// The ranks' shards of a model, and how they add up to one.
namespace pulse {

// Throws kInvalidArgument unless the range is of whole elements within the tensor.
void check_shard(const Shard& shard);

// Each slot's tensor, range and CRC.
void write_slots(ByteWriter& out, const Mirror::Slots& slots);

// What every rank wrote with `write_slots`.
class ShardTable {
 public:
  // Throws kInvalidArgument if this rank gives a tensor another type than an earlier one did.
  void read(ByteReader& in);

  // Sorted by name.
  [[nodiscard]] std::vector<TensorInfo> tensors() const;
  // Throws kInvalidArgument unless the shards cover the layout's tensors exactly once.
  [[nodiscard]] Hash digest(const Layout& layout) const;

 private:
  struct Entry {
    TensorInfo info;
    Extents extents;
  };
  std::map<std::string, Entry> entries_;
};

// Drops every slot that is not one of the shards, and sets memory aside for those that are missing.
void fit_mirror(Mirror& mirror, const std::vector<Shard>& shards);

// Once the ranks have agreed, one rank's full disk must not make it alone throw. The mirror then
// serves this process, and the next rebuilds it.
void settle_or_warn(Mirror& mirror, Mirror::Label label, const Observer& observer);

// Fills the mirror with these shards of the journey's target, which it cannot check by itself, and
// leaves it unsettled. Returns the target's layout.
LayoutPtr restore_shards(Mirror& mirror, const std::vector<Shard>& shards, Journey& journey);

}  // namespace pulse
