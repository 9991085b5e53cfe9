#include "publish/shards.h"

#include "base/parallel.h"
#include "codec/crc64.h"
#include "patch/memory_weights.h"
#include "stream/wire.h"

namespace pulse {

void check_shard(const Shard& shard) {
  const uint64_t size = shard.info.bytes();
  const unsigned element = element_bytes(shard.info.dtype);
  if (shard.begin > shard.end || shard.end > size || size > kMaxWeightBytes ||
      shard.begin % element != 0 || shard.end % element != 0) {
    fail(Code::kInvalidArgument,
         "bytes {} to {} are not whole elements within tensor {}, which is {}", shard.begin,
         shard.end, quote(shard.info.name), describe_type(shard.info));
  }
}

void write_slots(ByteWriter& out, const Mirror::Slots& slots) {
  out.varint(slots.size());
  for (const auto& [name, slot] : slots) {
    write_info(out, slot.info);
    out.varint(slot.begin);
    out.varint(slot.end);
    out.fixed(slot.crc);
  }
}

void ShardTable::read(ByteReader& in) {
  for (size_t count = in.count(1); count > 0; --count) {
    const TensorInfo info = read_info(in);
    Entry& entry = entries_.try_emplace(info.name, Entry{info}).first->second;
    if (entry.info != info) {
      fail(Code::kInvalidArgument, "tensor {} is {} on one rank and {} on another",
           quote(info.name), describe_type(entry.info), describe_type(info));
    }
    entry.extents.push_back({{0, in.varint(), in.varint()}, in.fixed<uint64_t>()});
  }
}

std::vector<TensorInfo> ShardTable::tensors() const {
  std::vector<TensorInfo> infos;
  for (const auto& entry : entries_) infos.push_back(entry.second.info);
  return infos;
}

Hash ShardTable::digest(const Layout& layout) const {
  Extents all;
  for (const auto& [name, entry] : entries_) {
    const std::optional<size_t> tensor = find_same(layout, entry.info);
    if (!tensor) fail(Code::kInvalidArgument, "tensor {} is not in the version", quote(name));
    for (Extent extent : entry.extents) {
      extent.range.tensor = *tensor;
      all.push_back(extent);
    }
  }
  return weights_digest(layout, tensor_crcs(layout, std::move(all)));
}

void fit_mirror(Mirror& mirror, const std::vector<Shard>& shards) {
  std::set<const Mirror::Slot*> kept;
  uint64_t missing = 0;
  for (const Shard& shard : shards) {
    const Mirror::Slot* slot = mirror.find(shard.info, shard.begin, shard.end);
    kept.insert(slot);
    if (slot == nullptr) missing += shard.end - shard.begin;
  }
  mirror.drop_unless([&](const Mirror::Slot& slot) { return kept.contains(&slot); });
  mirror.reserve(missing, shards.size());
}

void settle_or_warn(Mirror& mirror, Mirror::Label label, const Observer& observer) {
  try {
    mirror.settle(std::move(label));
  } catch (const Error& error) {
    observer.warn(fmt::format("the mirror could not be saved: {}", error.what()));
  }
}

LayoutPtr restore_shards(Mirror& mirror, const std::vector<Shard>& shards, Journey& journey) {
  mirror.unsettle();
  const auto download = journey.travel([&](Download& route) {
    const Replay& replay = route.replay();
    std::vector<Shard> known;
    std::copy_if(shards.begin(), shards.end(), std::back_inserter(known), [&](const Shard& shard) {
      return find_same(*replay.layout(), shard.info).has_value();
    });
    fit_mirror(mirror, known);
    std::vector<Mirror::Slot*> slots;
    std::vector<Range> ranges;
    for (const Shard& shard : known) {
      ranges.push_back({slots.size(), shard.begin, shard.end});
      slots.push_back(&mirror.place(shard.info, shard.begin, shard.end));
    }
    for_each_window(
        ranges, kWindowBytes, journey.run(), "apply", [&](unsigned, const Range& window) {
          const Mirror::Slot& slot = *slots[window.tensor];
          static_cast<void>(
              replay.read(*replay.layout()->find(slot.info.name), window.begin,
                          slot.bytes().subspan(window.begin - slot.begin, window.size())));
        });
    parallel_for(slots.size(), thread_count(journey.run().threads), [&](unsigned, size_t item) {
      slots[item]->crc = codec::crc64_from_memory(slots[item]->bytes());
    });
  });
  return download->replay().layout();
}

}  // namespace pulse
