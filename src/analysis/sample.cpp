#include "analysis/sample.h"

#include <cmath>

#include "analysis/float_grid.h"
#include "base/parallel.h"
#include "patch/chain.h"

namespace pulse {
namespace {

void add_tensor(Sample& sample, TensorInfo info) {
  info.name = std::to_string(sample.before.size());
  sample.bytes += info.bytes();
  sample.before.push_back({info, Bytes(info.bytes())});
  sample.after.push_back(sample.before.back());
}

// Nearly normal numbers, the same on every machine.
class Bell {
 public:
  explicit Bell(uint64_t seed) : state_(seed << 40) {}

  float operator()() {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    constexpr uint64_t kMask = (1 << 21) - 1;
    // The sum of three uniform numbers, with a deviation of 1.
    const auto sum = static_cast<int32_t>((bits & kMask) + (bits >> 21 & kMask) + (bits >> 43));
    return static_cast<float>(sum - 3 * (1 << 20)) / (1 << 20);
  }

 private:
  uint64_t state_;
};

constexpr float kWeightDeviation = 0.017F;  // Gives the median size of real models, 0.012.

// The deviation of the steps under which a share `changed` of such weights changes in BF16.
float step_deviation(double changed) {
  Bell bell(0);
  std::vector<double> reach(1 << 16);  // Each step, over the width of its weight's cell.
  for (double& cells : reach) {
    const uint32_t code = kBf16Grid.code_of(std::abs(bell() * kWeightDeviation));
    cells = code == 0 ? 0 : std::abs(bell()) / kBf16Grid.cell_width(code);
  }
  double low = 1e-14;
  double high = kWeightDeviation;
  while (high > low * 1.001) {
    const double middle = std::sqrt(low * high);
    double expected = 0;
    for (const double cells : reach) expected += std::min(1.0, middle * cells);
    (expected < changed * static_cast<double>(reach.size()) ? low : high) = middle;
  }
  return changed == 0 ? 0 : static_cast<float>(low);
}

}  // namespace

Sample sample_of(const Weights& before, const Weights& after, uint64_t bytes) {
  const Layout& layout = *after.layout();
  std::vector<Range> shared;
  uint64_t shared_bytes = 0;
  for (const Range& tensor : whole_tensors(layout)) {
    if (tensor.size() == 0 || !find_same(*before.layout(), layout.tensors()[tensor.tensor]))
      continue;
    shared.push_back(tensor);
    shared_bytes += tensor.size();
  }
  constexpr size_t kMostWindows = 4096;
  Sample sample;
  if (shared.empty()) return sample;
  for (uint64_t turn = 0; sample.bytes < bytes && turn < kMostWindows; ++turn) {
    // Multiples of the golden ratio are evenly spread, wherever they stop.
    const double place = std::fmod(static_cast<double>(turn) * 0.6180339887498949, 1.0);
    auto at = static_cast<uint64_t>(place * static_cast<double>(shared_bytes));
    auto tensor = shared.begin();
    for (; at >= tensor->size(); ++tensor) at -= tensor->size();
    at -= at % kWindowBytes;
    const TensorInfo& info = layout.tensors()[tensor->tensor];
    const Dtype dtype = dtype_bits(info.dtype) < 8 ? Dtype::kU8 : info.dtype;
    add_tensor(sample,
               {"", dtype, {std::min(kWindowBytes, tensor->end - at) / element_bytes(dtype)}});
    const auto fill = [at](const Weights& weights, size_t index, Bytes& data) {
      const ByteView found = weights.read(index, at, data);
      if (found.data() != data.data()) std::copy(found.begin(), found.end(), data.begin());
    };
    fill(before, *before.layout()->find(info.name), sample.before.back().data);
    fill(after, tensor->tensor, sample.after.back().data);
  }
  return sample;
}

Sample generate_sample(double sparsity, uint64_t bytes, const RunOptions& run) {
  constexpr uint64_t kColumns = 4096;
  Sample sample;
  while (sample.bytes < bytes) add_tensor(sample, {"", Dtype::kBF16, {kColumns / 8, kColumns}});
  const float deviation = step_deviation(1 - sparsity);
  parallel_for(sample.before.size(), thread_count(run.threads), [&](unsigned, size_t tensor) {
    run.cancel.check();
    Bell bell(tensor + 1);
    uint8_t* before = sample.before[tensor].data.data();
    uint8_t* after = sample.after[tensor].data.data();
    for (size_t at = 0, end = sample.before[tensor].data.size(); at < end; at += 2) {
      const float weight = bell() * kWeightDeviation;
      store(before + at, bf16_of(std::bit_cast<uint32_t>(weight)));
      store(after + at, bf16_of(std::bit_cast<uint32_t>(weight + bell() * deviation)));
    }
  });
  return sample;
}

}  // namespace pulse
