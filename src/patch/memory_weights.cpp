#include "patch/memory_weights.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"

namespace pulse {

void check_tensor_size(const TensorInfo& info, uint64_t bytes) {
  if (info.bytes() != bytes) {
    fail(Code::kInvalidArgument, "tensor {} is {}, which takes {} bytes, but has {}",
         quote(info.name), describe_type(info), info.bytes(), bytes);
  }
}

std::string describe_type(const TensorInfo& info) {
  return fmt::format("{} [{}]", dtype_name(info.dtype), fmt::join(info.shape, ", "));
}

MemoryWeights::MemoryWeights(std::span<const TensorView> tensors, const LayoutPtr& similar) {
  std::vector<const TensorView*> sorted;
  for (const TensorView& tensor : tensors) {
    check_tensor_size(tensor.info, tensor.data.size());
    sorted.push_back(&tensor);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const auto* left, const auto* right) { return left->info.name < right->info.name; });
  std::vector<TensorInfo> infos;
  for (const TensorView* tensor : sorted) {
    infos.push_back(tensor->info);
    data_.push_back(tensor->data);
  }
  layout_ =
      similar && similar->tensors() == infos ? similar : Layout::standard(std::move(infos), {}, {});
}

std::vector<Destination> without_ties(std::vector<Destination> destinations, const Layout& layout,
                                      const std::function<bool(size_t, size_t)>& same) {
  const std::less<> below;
  std::stable_sort(destinations.begin(), destinations.end(),
                   [&](const auto& left, const auto& right) {
                     return below(left.data.data(), right.data.data());
                   });
  std::vector<Destination> kept;
  for (const Destination& next : destinations) {
    if (next.data.empty()) continue;
    if (kept.empty() ||
        !below(next.data.data(), kept.back().data.data() + kept.back().data.size())) {
      kept.push_back(next);
      continue;
    }
    const Destination& last = kept.back();
    if (next.data.data() != last.data.data() || next.data.size() != last.data.size() ||
        !same(last.tensor, next.tensor)) {
      fail(
          Code::kInvalidArgument,
          "tensors {} and {} share memory in the target, but differ in the new weights; untie them",
          quote(layout.tensors()[last.tensor].name), quote(layout.tensors()[next.tensor].name));
    }
  }
  return kept;
}

void copy_tensors(const Weights& source, std::span<const Destination> destinations,
                  unsigned threads) {
  std::vector<Range> ranges;
  for (const Destination& destination : destinations) {
    ranges.push_back({ranges.size(), 0, destination.data.size()});
  }
  for_each_window(ranges, 4 * kWindowBytes, {threads}, "", [&](unsigned, const Range& window) {
    const Destination& destination = destinations[window.tensor];
    const MutableByteView out = destination.data.subspan(window.begin, window.size());
    const ByteView bytes = source.read(destination.tensor, window.begin, out);
    if (bytes.data() != out.data()) std::memcpy(out.data(), bytes.data(), out.size());
  });
}

}  // namespace pulse
