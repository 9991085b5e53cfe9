#include "publish/full_copy.h"

#include <algorithm>

#include "publish/non_finite.h"

namespace pulse {
namespace {

const BaseTensors::Entry* base_of(const Mirror::Slot& slot, const OpenBase* base) {
  return base != nullptr && slot.size() != 0 ? base->tensors->find(slot.info) : nullptr;
}

Segment segment_of(const Mirror::Slot& slot, const Range& range, const OpenBase* base) {
  Segment segment{range, slot.info.dtype, reader_of(slot.bytes(), slot.begin)};
  if (slot.on_gpu()) segment.after_on_gpu = slot.on_gpu() + (range.begin - slot.begin);
  if (const BaseTensors::Entry* old = base_of(slot, base)) {
    segment.before = [old](uint64_t offset, MutableByteView scratch) {
      return old->read(offset, scratch);
    };
  }
  return segment;
}

// The encoder's count also has every such weight of the tensors that the base lacks.
uint64_t turned_on_base(const Mirror::Slots& slots, const OpenBase& base, uint64_t turned,
                        const RunOptions& run) {
  if (turned == 0) return 0;
  Mirror::Slots others = slots;
  std::erase_if(others, [&](const auto& named) { return base_of(named.second, &base) != nullptr; });
  return turned - std::min(turned, count_non_finite(others, run).held);
}

}  // namespace

CopySizes estimate_sizes(const Mirror::Slots& slots, const OpenBase& base, Codec codec,
                         const RunOptions& run) {
  constexpr uint64_t kSamples = 32;
  uint64_t total = 0;
  for (const auto& entry : slots) total += entry.second.size();
  const uint64_t stride = std::max(kCellBytes, total / kSamples);
  const auto size_with = [&](const OpenBase* used) {
    std::vector<Segment> segments;
    uint64_t sampled = 0;
    uint64_t passed = 0;
    for (const auto& [name, slot] : slots) {
      for (uint64_t at = slot.begin, end = 0; at < slot.end; at = end) {
        end = next_edge(at, kCellBytes, slot.end);
        const uint64_t before = std::exchange(passed, passed + end - at);
        if (total > kSamples * kCellBytes && before / stride == passed / stride) continue;
        segments.push_back(segment_of(slot, {segments.size(), at, end}, used));
        sampled += end - at;
      }
    }
    uint64_t bytes = 0;
    PatchEncoder encoder(used != nullptr ? codec : Codec::kDense, {run.threads, run.cancel}, 0,
                         [&](const EncodedGroup& group) { bytes += group.payload.size(); });
    encoder.add(segments);
    encoder.finish();
    const double scale =
        static_cast<double>(total) / static_cast<double>(std::max<uint64_t>(sampled, 1));
    return static_cast<uint64_t>(static_cast<double>(bytes) * scale);
  };
  return {size_with(nullptr), size_with(&base)};
}

Bytes encode_full_copy(const Mirror::Slots& slots, const OpenBase* base, Codec codec,
                       Upload& upload, const RunOptions& run) {
  std::vector<Segment> segments;
  uint64_t total = 0;
  for (const auto& [name, slot] : slots) {
    segments.push_back(segment_of(slot, {segments.size(), slot.begin, slot.end}, base));
    total += slot.size();
  }
  PatchEncoder encoder(base != nullptr ? codec : Codec::kDense, run, total,
                       [&](EncodedGroup group) { upload.add(std::move(group)); });
  encoder.add(segments);
  const PatchEncoder::Totals totals = encoder.finish();
  upload.close_object();

  const std::vector<uint64_t> old_crcs = range_crcs(totals.before, slots.size());
  const std::vector<uint64_t> new_crcs = range_crcs(totals.after, slots.size());
  ByteWriter out;
  out.varint(totals.changed);
  out.varint(base != nullptr ? turned_on_base(slots, *base, totals.non_finite.turned, run) : 0);
  size_t number = 0;
  for (const auto& [name, slot] : slots) {
    if (new_crcs[number] != slot.crc)
      fail(Code::kCorrupt, "the mirror's copy of tensor {} has changed", quote(name));
    if (base_of(slot, base) != nullptr) {
      out.text(name);
      out.varint(slot.begin);
      out.varint(slot.end);
      out.fixed(old_crcs[number]);
    }
    ++number;
  }
  return out.take();
}

BaseDifference check_base_was_read(const OpenBase& base, const std::vector<Bytes>& messages) {
  BaseDifference difference;
  std::map<std::string, Extents> read;
  for (const Bytes& message : messages) {
    ByteReader in(message, "a rank's CRCs of the base");
    difference.changed += in.varint();
    difference.turned_non_finite += in.varint();
    while (in.remaining() > 0) {
      Extents& extents = read[in.text()];
      extents.push_back({{0, in.varint(), in.varint()}, in.fixed<uint64_t>()});
    }
  }
  for (const BaseTable::Row& row : base.table.rows) {
    const auto found = read.find(row.info.name);
    if (found == read.end()) continue;
    sort_extents(found->second);
    if (range_crcs(found->second, 1)[0] == row.crc) continue;
    base.has_failed = true;
    fail(Code::kWrongBase, "tensor {} of the base, {}, has changed, or differs between the ranks",
         quote(row.info.name), base.model.describe());
  }
  return difference;
}

void store_base_table(Store& store, const OpenBase& base, const Cancel& cancel) {
  const std::string key = keys::base_table(base.model);
  const Bytes table = base.table.encode();
  if (store.create(key, table, cancel)) return;
  if (store.size(key, cancel) != table.size() ||
      store.get(key, {table.size(), true}, cancel) != table)
    store.put(key, table, false, cancel);
}

}  // namespace pulse
