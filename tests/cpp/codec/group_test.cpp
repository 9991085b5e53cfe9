#include <cmath>
#include <thread>

#include "codec/fixtures.h"
#include "support/testing.h"

namespace pulse::codec {
namespace {

using testing::fails;
using testing::random_bytes;

ChunkMode mode_of(Id id, const TestChunk& chunk) {
  const Bytes payload = encode(id, {chunk});
  return GroupDecoder::make(id, payload, shapes_of({chunk}))->mode(0);
}

class Group : public OnEachTarget {};
PULSE_RUN_ON_EACH_TARGET(Group);

TEST_P(Group, EveryDtypeRoundTripsWithTheSamePayloadOnEveryTarget) {
  static const std::vector<TestChunk> chunks = [] {
    std::vector<TestChunk> all;
    for (const Dtype dtype : all_dtypes()) {
      for (const size_t elements : {1, 3, 63, 64, 65, 2047, 2048, 2049, 5000}) {
        all.push_back(
            step(dtype, weights(dtype, elements, all.size()), 40, Move::kAnyDistance, all.size()));
      }
    }
    return all;
  }();
  for (const Id id : kIds) {
    const Bytes payload = encode(id, chunks);
    EXPECT_TRUE(decodes(id, payload, chunks));
    cap_simd_target(simd_targets().back().name);
    EXPECT_EQ(payload, encode(id, chunks));
    cap_simd_target(GetParam());
  }
}

// Zeros, denormals, the largest number, infinities and NaNs of both signs, or an integer's limits.
std::vector<uint32_t> special_values(LaneFormat format) {
  const uint32_t sign = 1U << (8 * format.bytes - 1);
  const uint32_t infinity = (exponent_count(format) - 1) << format.exponent_shift;
  std::vector<uint32_t> values;
  for (const uint32_t magnitude :
       {0U, 1U, 1U << format.exponent_shift, infinity - 1, infinity, infinity + 1, sign - 1}) {
    values.insert(values.end(), {magnitude & (sign - 1), magnitude | sign});
  }
  return values;
}

TEST_P(Group, EverySpecialValueBecomesEveryOther) {
  constexpr size_t kSpacing = 64;  // Keeps the chunk sparse.
  for (const Dtype dtype : kLaneDtypes) {
    const std::vector<uint32_t> values = special_values(lane_format(dtype));
    const Bytes rest = weights(dtype, values.size() * values.size() * kSpacing, 1);
    TestChunk chunk{dtype, rest, rest};
    for (size_t pair = 0; pair < values.size() * values.size(); ++pair) {
      set_lane(dtype, chunk.before, pair * kSpacing, values[pair / values.size()]);
      set_lane(dtype, chunk.after, pair * kSpacing, values[pair % values.size()]);
    }
    for (const Id id : kIds) EXPECT_TRUE(round_trips(id, {chunk}));
    for (const Id id : kSparseIds) EXPECT_EQ(mode_of(id, chunk), ChunkMode::kSparse);
  }
}

TEST(Codec, TheLongestGapsRoundTrip) {
  for (const Dtype dtype : {Dtype::kU8, Dtype::kBF16, Dtype::kF32}) {
    const size_t lanes = kChunkBytes / lane_format(dtype).bytes;
    std::vector<TestChunk> chunks;
    for (const size_t lane : {size_t{0}, size_t{65535}, lanes - 2, lanes - 1}) {
      chunks.push_back({dtype, Bytes(kChunkBytes), Bytes(kChunkBytes)});
      set_lane(dtype, chunks.back().after, lane, 0x80808080);
    }
    for (const Id id : kSparseIds) EXPECT_TRUE(round_trips(id, chunks));
  }
}

// The first chunk has no change in a class that fills it, and the second gives that class a table.
TEST(Codec, AWholeChunkOfOneUnchangedClassEndsItsList) {
  const Dtype dtype = Dtype::kF8E4M3;
  TestChunk first{dtype, Bytes(kChunkBytes), Bytes(kChunkBytes)};
  first.before[9] = 0x40;
  TestChunk second{dtype, Bytes(100), Bytes(100)};
  second.after[50] = 1;
  EXPECT_TRUE(round_trips(Id::kContext, {first, second}));
}

TEST(Codec, ChunksOfEveryScaleShareAGroup) {
  std::vector<TestChunk> chunks;
  for (uint32_t exponent = 0; exponent < 256; exponent += 5) {
    const std::vector<uint32_t> lanes(300, exponent << 7 | 0x55);
    chunks.push_back(
        step(Dtype::kBF16, from_lanes(Dtype::kBF16, lanes), 20, Move::kNeighbour, exponent));
  }
  EXPECT_TRUE(round_trips(Id::kContext, chunks));
}

TEST(Codec, UnchangedChunksCostAFewBytesInAll) {
  const Bytes same = weights(Dtype::kBF16, 100, 1);
  const std::vector<TestChunk> chunks(1000, {Dtype::kBF16, same, same});
  for (const Id id : kSparseIds) {
    EXPECT_EQ(encode(id, chunks).size(), 2);
    EXPECT_TRUE(round_trips(id, chunks));
  }
}

TEST(Codec, NoShareOfChangesIsMuchLargerThanDense) {
  for (const Dtype dtype : {Dtype::kU8, Dtype::kF8E4M3, Dtype::kBF16, Dtype::kF32, Dtype::kI64}) {
    for (const unsigned per_mille : {120, 300, 600, 850, 1000}) {
      // New weights as good as the old, which dense compresses and distances do not.
      TestChunk chunk = step(dtype, weights(dtype, 8000, 1), per_mille, Move::kRandomBits, 2);
      const Bytes fresh = weights(dtype, 8000, 3);
      for (size_t i = 0; i < fresh.size() / lane_format(dtype).bytes; ++i) {
        if (lane_at(dtype, chunk.before, i) == lane_at(dtype, chunk.after, i)) continue;
        set_lane(dtype, chunk.after, i, lane_at(dtype, fresh, i));
      }
      const size_t dense = encode(Id::kDense, {chunk}).size();
      EXPECT_LE(dense, chunk.after.size() + 8);
      for (const Id id : kSparseIds) {
        const Bytes payload = encode(id, {chunk});
        EXPECT_TRUE(decodes(id, payload, {chunk}));
        EXPECT_LE(payload.size(), dense + dense / 20)
            << dtype_name(dtype) << " " << per_mille << " codec " << static_cast<int>(id);
      }
    }
  }
}

TEST(Codec, ContextKeepsSmallStepsSparseEvenIfAllChange) {
  const TestChunk chunk =
      step(Dtype::kF32, weights(Dtype::kF32, 20000, 1), 1000, Move::kNeighbour, 2);
  const Bytes payload = encode(Id::kContext, {chunk});
  EXPECT_TRUE(decodes(Id::kContext, payload, {chunk}));
  EXPECT_LT(payload.size(), 20000 / 8 + 100);  // A sign for each.
}

TEST(Codec, ContextComesCloseToTheEntropyGivenTheExponent) {
  std::mt19937_64 random(1);
  std::vector<TestChunk> chunks;
  double bits = 0;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    const Bytes before = weights(Dtype::kBF16, kChunkBytes / 2, seed);
    Bytes after = before;
    for (size_t i = 0; i < before.size() / 2; ++i) {
      // As in training, a weight of half the size is twice as likely to change.
      const uint32_t lane = lane_at(Dtype::kBF16, before, i);
      const uint64_t odds = std::max(256 >> std::min(127 - (lane >> 7 & 255), 8U), 1);
      const bool changes = random() % odds == 0;
      const double chance = 1.0 / static_cast<double>(odds);
      bits += changes ? 1 - std::log2(chance) : -std::log2(1 - chance);
      if (changes) set_lane(Dtype::kBF16, after, i, lane + random() % 2 * 2 - 1);
    }
    chunks.push_back({Dtype::kBF16, before, after});
  }
  EXPECT_LT(static_cast<double>(encode(Id::kContext, chunks).size()), 1.04 * bits / 8);
}

TEST(Codec, DenseCodesTheExponentsAtTheirEntropy) {
  const TestChunk chunk{Dtype::kBF16, {}, weights(Dtype::kBF16, kChunkBytes / 2, 1)};
  EXPECT_LT(encode(Id::kDense, {chunk}).size(), kChunkBytes * 101 / 160);  // 8 + 2 bits of 16.
}

TEST(Codec, ValuesDecodeWithNoBase) {
  const TestChunk chunk =
      step(Dtype::kBF16, weights(Dtype::kBF16, 5000, 1), 20, Move::kRandomBits, 2);
  Workspace workspace;
  for (const Id id : {Id::kValuesZstd, Id::kValuesLz4}) {
    const Bytes payload = encode(id, {chunk});
    const Changes changes =
        GroupDecoder::make(id, payload, shapes_of({chunk}))->decode_sparse(0, {}, workspace);
    Bytes target = chunk.before;
    scatter(2, changes.lanes, changes.values, target.data());
    EXPECT_EQ(target, chunk.after);
    EXPECT_EQ(changes.crcs.before | changes.crcs.after, 0);
  }
}

TEST(Codec, APayloadDoesNotDependOnTheEncodersEarlierGroups) {
  const std::vector<TestChunk> earlier = {
      step(Dtype::kF32, weights(Dtype::kF32, 9000, 1), 100, Move::kAnyDistance, 1),
      step(Dtype::kBF16, random_bytes(9000, 2), 1000, Move::kRandomBits, 2)};
  for (const Id id : kIds) {
    const auto encoder = GroupEncoder::make(id);
    encode(*encoder, id, earlier);
    EXPECT_EQ(encode(*encoder, id, mixed_group()), encode(id, mixed_group()));
  }
}

TEST(Codec, WithoutAdvanceTheBaseIsOnlyRead) {
  const TestChunk chunk = mixed_group().front();
  for (const Id id : kSparseIds) {
    Bytes base = chunk.before;
    const auto encoder = GroupEncoder::make(id);
    encoder->add(chunk.dtype, base, chunk.after, nullptr);
    EXPECT_EQ(base, chunk.before);
    EXPECT_EQ(encoder->finish(), encode(id, {chunk}));
  }
}

TEST(Codec, AdvanceFillsAMirrorThatHadNoBase) {
  const Bytes after = random_bytes(100, 1);
  Bytes mirror(after.size());
  GroupEncoder::make(Id::kDense)->add(Dtype::kU8, {}, after, mirror.data());
  EXPECT_EQ(mirror, after);
}

TEST(Codec, AGroupFillsUpBeforeItPassesAnyLimit) {
  const Bytes noise = random_bytes(kChunkBytes, 1);
  const std::vector<TestChunk> fillers = {step(Dtype::kU8, {7}, 0, Move::kNeighbour, 1),
                                          {Dtype::kU8, {}, noise},
                                          step(Dtype::kU8, noise, 700, Move::kNeighbour, 1)};
  for (const Id id : {Id::kContext, Id::kValuesZstd}) {
    for (const TestChunk& chunk : fillers) {
      const auto encoder = GroupEncoder::make(id);
      const auto add = [&] { encoder->add(chunk.dtype, chunk.before, chunk.after, nullptr); };
      std::vector<TestChunk> chunks;
      for (; !encoder->full(); chunks.push_back(chunk)) add();
      EXPECT_TRUE(fails(add, Code::kInvalidArgument, "full group"));
      EXPECT_TRUE(decodes(id, encoder->finish(), chunks));
      EXPECT_FALSE(encoder->full());
    }
  }
}

TEST(Codec, ThreadsShareADecoder) {
  const TestChunk chunk = mixed_group().front();
  for (const Id id : kSparseIds) {
    const Bytes payload = encode(id, {chunk});
    const auto decoder = GroupDecoder::make(id, payload, shapes_of({chunk}));
    const auto work = [&] {
      Workspace workspace;
      for (int round = 0; round < 200; ++round) {
        Bytes target = chunk.before;
        const Changes changes = decoder->decode_sparse(0, target, workspace);
        scatter(2, changes.lanes, changes.values, target.data());
        ASSERT_EQ(target, chunk.after);
      }
    };
    std::thread other(work);
    work();
    other.join();
  }
}

TEST(Codec, WrongCallsAreRefused) {
  const Bytes four(4);
  const auto refuses = [](Id id, Dtype dtype, ByteView before, ByteView after) {
    return fails([&] { GroupEncoder::make(id)->add(dtype, before, after, nullptr); },
                 Code::kInvalidArgument);
  };
  EXPECT_TRUE(refuses(Id::kContext, Dtype::kU8, {}, {}));
  EXPECT_TRUE(refuses(Id::kContext, Dtype::kU8, {}, Bytes(kChunkBytes + 1)));
  EXPECT_TRUE(refuses(Id::kContext, Dtype::kI64, four, four));
  EXPECT_TRUE(refuses(Id::kContext, Dtype::kU8, Bytes(3), four));
  EXPECT_TRUE(refuses(Id::kDense, Dtype::kU8, four, four));
  EXPECT_TRUE(refuses(static_cast<Id>(kIdCount), Dtype::kU8, four, four));

  const std::vector<TestChunk> chunks = mixed_group();
  const Bytes payload = encode(Id::kContext, chunks);
  const auto decoder = GroupDecoder::make(Id::kContext, payload, shapes_of(chunks));
  Workspace workspace;
  Bytes out(chunks[0].after.size());
  EXPECT_TRUE(fails([&] { decoder->decode_sparse(0, {}, workspace); }, Code::kInvalidArgument));
  EXPECT_TRUE(fails([&] { decoder->decode_sparse(0, four, workspace); }, Code::kInvalidArgument));
  EXPECT_TRUE(fails([&] { decoder->decode_dense(0, out, workspace); }, Code::kInvalidArgument));
  EXPECT_TRUE(fails([&] { decoder->decode_dense(4, out, workspace); }, Code::kInvalidArgument));
}

}  // namespace
}  // namespace pulse::codec
