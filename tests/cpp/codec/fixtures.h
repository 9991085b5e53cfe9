#pragma once

#include <gtest/gtest.h>

#include <random>

#include "codec/kernels.h"

namespace pulse::codec {

constexpr std::array<Id, 3> kSparseIds = {Id::kContext, Id::kValuesZstd, Id::kValuesLz4};
constexpr std::array<Id, 4> kIds = {Id::kDense, Id::kContext, Id::kValuesZstd, Id::kValuesLz4};

std::vector<Dtype> all_dtypes();
// One dtype of each lane format.
constexpr std::array<Dtype, 8> kLaneDtypes = {Dtype::kU8,  Dtype::kF8E5M2, Dtype::kF8E4M3,
                                              Dtype::kI16, Dtype::kF16,    Dtype::kBF16,
                                              Dtype::kI32, Dtype::kF32};

struct TestChunk {
  Dtype dtype = Dtype::kU8;
  Bytes before;  // Empty if there is no base.
  Bytes after;
};

uint32_t lane_at(Dtype dtype, ByteView bytes, size_t lane);
void set_lane(Dtype dtype, Bytes& bytes, size_t lane, uint32_t value);
Bytes from_lanes(Dtype dtype, const std::vector<uint32_t>& lanes);

// Each lower exponent is half as common as the one above, as in trained weights.
Bytes weights(Dtype dtype, size_t elements, uint64_t seed);

enum class Move : uint8_t { kNeighbour, kAnyDistance, kRandomBits };

// Changes each lane with a chance of `per_mille` in 1,000.
TestChunk step(Dtype dtype, Bytes before, unsigned per_mille, Move move, uint64_t seed);

size_t lanes_in(const TestChunk& chunk);
inline TestChunk unchanged(Dtype dtype, const Bytes& bytes) { return {dtype, bytes, bytes}; }
// Makes a lane's new value `step` representable values above its old one.
void move_lane(TestChunk& chunk, size_t lane, int64_t step);

// Chunks of every mode and lane size in a few hundred bytes of payload.
std::vector<TestChunk> mixed_group();

std::vector<ChunkShape> shapes_of(const std::vector<TestChunk>& chunks);

// These check every count and CRC on the way, and that apply_sparse agrees with decode_sparse. The
// dense codec is not given the bases.
Bytes encode(GroupEncoder& encoder, Id id, const std::vector<TestChunk>& chunks);
Bytes encode(Id id, const std::vector<TestChunk>& chunks);
std::vector<Bytes> decode(Id id, ByteView payload, const std::vector<TestChunk>& chunks);

::testing::AssertionResult decodes(Id id, ByteView payload, const std::vector<TestChunk>& chunks);
inline ::testing::AssertionResult round_trips(Id id, const std::vector<TestChunk>& chunks) {
  return decodes(id, encode(id, chunks), chunks);
}

// Runs a test once on each instruction set that this processor has.
class OnEachTarget : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    cap_simd_target(GetParam());
    ASSERT_EQ(simd_target(), GetParam());
  }
  void TearDown() override { cap_simd_target(usual_); }

 private:
  std::string_view usual_ = simd_target();
};

std::vector<std::string> target_names();

#define PULSE_RUN_ON_EACH_TARGET(suite)                                         \
  INSTANTIATE_TEST_SUITE_P(Targets, suite, ::testing::ValuesIn(target_names()), \
                           [](const auto& target) { return target.param; })

}  // namespace pulse::codec
