#include <cmath>
#include <random>

#include "base/fail.h"
#include "cuda/gpu.h"
#include "loco/arithmetic.h"

namespace pulse::loco {
namespace {

constexpr uint64_t kF32Weights = kTileWeights + 45;
constexpr uint64_t kBf16Weights = 333;

// Takes every path through the arithmetic, and returns all the bytes that it made on the way.
Bytes exercise(Arithmetic& arithmetic, const LiveModel& weights, const Coding& coding) {
  ByteWriter made;
  const auto input_of = [&](const std::vector<LocoMessage>& blocks) {
    made.raw(blocks.at(0).bytes);
    return Input{coding, {blocks[0].bytes}};
  };
  const Encoded sent = arithmetic.encode(0, coding, 7, weights);
  made.fixed(sent.theta_crc);
  made.fixed(sent.squares);
  if (sent.blocks.empty()) return made.take();
  const std::array inputs{input_of(sent.blocks), input_of(sent.blocks), input_of(sent.blocks)};
  const std::vector<LocoMessage> merged = arithmetic.merge(0, inputs, coding, 7);
  const Input mean = input_of(merged);
  arithmetic.step(0, {&mean, 1}, {1, 0.7F, 0.9F, false, true}, weights);
  const Encoded again = arithmetic.encode(0, coding, 7, weights);
  arithmetic.commit(0, coding, weights);
  if (!again.blocks.empty()) arithmetic.take_back(0, input_of(again.blocks));
  return made.take();
}

}  // namespace

void test_gpu_arithmetic(cuda::Gpu& gpu) {
  Shape shape{{{"f", Dtype::kF32, {kF32Weights}}, {"b", Dtype::kBF16, {kBf16Weights}}}};
  shape.grid.add_tensor(kF32Weights);
  shape.grid.add_tensor(kBf16Weights);
  // One block of memory holds the state, and then the two tensors.
  const uint64_t f32_at = 3 * shape.grid.size() * sizeof(float);
  const uint64_t bf16_at = f32_at + kF32Weights * sizeof(float);
  std::vector<float> start(bf16_at / sizeof(float) + kBf16Weights);
  auto* const start_bytes = reinterpret_cast<uint8_t*>(start.data());
  const size_t size = start.size() * sizeof(float);
  std::minstd_rand random;
  const auto draw = [&](int power) {
    return std::ldexp(static_cast<float>(random() % 20'001) - 10'000, power);
  };
  for (uint64_t i = 0; i < kF32Weights + kBf16Weights; ++i) {
    const bool is_f32 = i < kF32Weights;
    const float theta = start[is_f32 ? i : shape.grid.start(1) + i - kF32Weights] = draw(-18);
    const auto bits = std::bit_cast<uint32_t>(theta + draw(-25));
    if (is_f32) {
      store(start_bytes + f32_at + 4 * i, bits);
    } else {
      store(start_bytes + bf16_at + 2 * (i - kF32Weights), static_cast<uint16_t>(bits >> 16));
    }
  }

  const std::optional<cuda::DeviceMemory> memory = gpu.device().allocate(size);
  if (!memory) fail(Code::kUnsupported, "it has no memory free for a round's buffers");
  const GpuPointer block{&gpu, memory->address};
  const LiveModel on_gpu(std::vector<LiveTensor>{{shape.tensors[0], {.gpu = block + f32_at}},
                                                 {shape.tensors[1], {.gpu = block + bf16_at}}});
  const std::unique_ptr<Arithmetic> tested = gpu_arithmetic(shape, block);
  std::vector<float> expected(start.size());
  auto* const host = reinterpret_cast<uint8_t*>(expected.data());
  const LiveModel on_host(std::vector<LiveTensor>{{shape.tensors[0], {host + f32_at}},
                                                  {shape.tensors[1], {host + bf16_at}}});
  const std::unique_ptr<Arithmetic> known = host_arithmetic(shape, expected.data(), 1);

  for (const Coding& coding : {Coding{false, INFINITY, 1, 2, true}, Coding{false, INFINITY, 24},
                               Coding{true, INFINITY, 24}}) {
    std::ranges::copy(start, expected.begin());
    gpu.write(block, {start_bytes, size});
    Bytes made;
    try {
      made = exercise(*tested, on_gpu, coding);
    } catch (const Error& error) {
      fail(Code::kUnsupported, "LoCo's kernels fail: {}", error.what());
    }
    Bytes found(size);
    gpu.read(block, found);
    if (made != exercise(*known, on_host, coding) ||
        !std::equal(found.begin(), found.end(), host)) {
      fail(Code::kUnsupported, "its round of LoCo differs from the CPU's");
    }
  }
}

}  // namespace pulse::loco
