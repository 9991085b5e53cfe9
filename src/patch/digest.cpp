#include "patch/digest.h"

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/crc64.h"

namespace pulse {

void add_extent(Extents& extents, const Extent& extent) {
  if (extents.empty() || extents.back().range.tensor != extent.range.tensor ||
      extents.back().range.end != extent.range.begin) {
    extents.push_back(extent);
    return;
  }
  extents.back().range.end = extent.range.end;
  extents.back().crc = codec::crc64_combine(extents.back().crc, extent.crc, extent.range.size());
}

Extents joined(const std::vector<Extents>& lists) {
  Extents all;
  for (const Extents& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

std::vector<uint64_t> range_crcs(const Extents& extents, size_t tensors) {
  std::vector<uint64_t> crcs(tensors);
  for (const Extent& extent : extents) {
    uint64_t& crc = crcs[extent.range.tensor];
    crc = crc == 0 ? extent.crc : codec::crc64_combine(crc, extent.crc, extent.range.size());
  }
  return crcs;
}

std::vector<uint64_t> tensor_crcs(const Layout& layout, Extents extents) {
  std::erase_if(extents, [](const Extent& extent) { return extent.range.size() == 0; });
  std::sort(extents.begin(), extents.end(), [](const Extent& left, const Extent& right) {
    return std::tie(left.range.tensor, left.range.begin) <
           std::tie(right.range.tensor, right.range.begin);
  });
  auto next = extents.begin();
  for (size_t tensor = 0; tensor < layout.tensors().size(); ++tensor) {
    uint64_t covered = 0;
    for (; next != extents.end() && next->range.tensor == tensor; ++next) {
      if (next->range.begin < covered) {
        fail(Code::kInvalidArgument, "byte {} of tensor {} was given twice", next->range.begin,
             quote(layout.tensors()[tensor].name));
      }
      if (next->range.begin > covered) break;
      covered = next->range.end;
    }
    if (covered != layout.bytes(tensor)) {
      fail(Code::kInvalidArgument, "byte {} of tensor {} was never given", covered,
           quote(layout.tensors()[tensor].name));
    }
  }
  return range_crcs(extents, layout.tensors().size());
}

std::vector<uint64_t> read_crcs(const Weights& weights, const RunOptions& run, Extents known) {
  const Layout& layout = *weights.layout();
  std::vector<Range> unread = whole_tensors(layout);
  for (const Extent& extent : known) unread[extent.range.tensor].end = 0;

  const unsigned threads = thread_count(run.threads);
  std::vector<Scratch> scratch(threads);
  std::vector<Extents> found(threads);
  for_each_window(unread, kWindowBytes, run, "verify", [&](unsigned worker, const Range& window) {
    const ByteView bytes =
        weights.read(window.tensor, window.begin, scratch[worker].take(window.size()));
    add_extent(found[worker], {window, codec::crc64_from_memory(bytes)});
  });
  found.push_back(std::move(known));
  return tensor_crcs(layout, joined(found));
}

Hash weights_digest(const Layout& layout, std::span<const uint64_t> crcs) {
  ByteWriter table;
  for (size_t tensor = 0; tensor < crcs.size(); ++tensor) {
    const TensorInfo& info = layout.tensors()[tensor];
    table.text(info.name);
    table.text(dtype_name(info.dtype));
    table.varint(info.shape.size());
    for (const uint64_t dimension : info.shape) table.varint(dimension);
    table.fixed(crcs[tensor]);
  }
  return sha256(table.view());
}

Hash read_digest(const Weights& weights, const RunOptions& run, Extents known) {
  return weights_digest(*weights.layout(), read_crcs(weights, run, std::move(known)));
}

Hash weights_sha256(const Weights& weights, const RunOptions& run) {
  Sha256 hash;
  Scratch scratch;
  for_each_window(
      whole_tensors(*weights.layout()), kWindowBytes, {1, run.cancel, run.observer}, "verify",
      [&](unsigned, const Range& window) {
        hash.update(weights.read(window.tensor, window.begin, scratch.take(window.size())));
      });
  return hash.finish();
}

}  // namespace pulse
