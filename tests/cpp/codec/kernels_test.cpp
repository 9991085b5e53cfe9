#include <numeric>

#include "codec/crc64.h"
#include "codec/fixtures.h"
#include "support/testing.h"

// Each kernel on each instruction set, against a loop over one lane at a time.
namespace pulse::codec {
namespace {

using testing::random_bytes;
using Numbers = std::vector<uint32_t>;

uint64_t plain_crc(ByteView bytes) {
  uint64_t crc = ~uint64_t{0};
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ ((crc & 1) != 0 ? 0xC96C5795D7870F42 : 0);
  }
  return ~crc;
}

TEST(Crc64, IsCrc64Xz) {
  EXPECT_EQ(crc64(view_of("123456789")), 0x995DC9BBDF1939FA);
  const Bytes bytes = random_bytes(5000, 1);
  for (const size_t size : {0, 1, 15, 16, 17, 255, 256, 257, 4096, 4999}) {
    const ByteView part = ByteView(bytes).subspan(1, size);
    EXPECT_EQ(crc64(part), plain_crc(part)) << size;
  }
}

TEST(Crc64, ContinuesAndCombines) {
  const Bytes bytes = random_bytes(kChunkBytes + 77, 2);
  for (const size_t cut : {size_t{0}, size_t{1}, size_t{77}, size_t{70001}, bytes.size()}) {
    const ByteView first = ByteView(bytes).first(cut);
    const ByteView second = ByteView(bytes).subspan(cut);
    EXPECT_EQ(crc64(second, crc64(first)), crc64(bytes));
    EXPECT_EQ(crc64_combine(crc64(first), crc64(second), second.size()), crc64(bytes));
  }
}

TEST(Crc64, CombinesAlikeInAnyGroupingAtHugeSizes) {
  for (unsigned shift = 0; shift < 63; ++shift) {
    const uint64_t size = (uint64_t{1} << shift) + 1;
    EXPECT_EQ(crc64_combine(crc64_combine(11, 22, size), 33, size),
              crc64_combine(11, crc64_combine(22, 33, size), 2 * size));
  }
}

struct Case {
  TestChunk chunk;
  uint32_t window = 0;
  std::array<Numbers, kClasses> members;
  Numbers lanes;
  Numbers values;
  Numbers flips;
  Numbers gaps;
  ClassCounts changes{};
  ClassCounts members_left{};
};

Case work_out(TestChunk chunk, uint32_t window) {
  const LaneFormat format = lane_format(chunk.dtype);
  Case plain{.window = window};
  for (uint32_t lane = 0; lane < chunk.before.size() / format.bytes; ++lane) {
    const uint32_t before = lane_at(chunk.dtype, chunk.before, lane);
    const uint32_t after = lane_at(chunk.dtype, chunk.after, lane);
    const uint32_t exponent = (before >> format.exponent_shift) % (1U << format.exponent_bits);
    const uint32_t c = std::clamp(exponent, window, window + 15) - window;
    plain.members[c].push_back(lane);
    if (before == after) {
      ++plain.members_left[c];
      continue;
    }
    plain.lanes.push_back(lane);
    plain.values.push_back(after);
    plain.flips.push_back(before ^ after);
    plain.gaps.push_back(std::exchange(plain.members_left[c], 0) | c << ChangeList::kClassShift);
    ++plain.changes[c];
  }
  plain.chunk = std::move(chunk);
  return plain;
}

// Sizes on both sides of each vector, word, block, search step and chunk.
std::vector<Case> make_cases() {
  std::vector<Case> cases;
  for (const Dtype dtype : kLaneDtypes) {
    const LaneFormat format = lane_format(dtype);
    const size_t most = kChunkBytes / format.bytes;
    for (const size_t lanes : std::vector<size_t>{1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 2047, 2048,
                                                  2049, 6000, 16 * kBlockLanes + 1, most}) {
      const uint64_t seed = cases.size();
      const uint32_t windows = exponent_count(format) - class_count(format);
      const unsigned per_mille = lanes < 100 ? 400 : 12;
      cases.push_back(
          work_out(step(dtype, weights(dtype, lanes, seed), per_mille, Move::kAnyDistance, seed),
                   std::max(exponent_count(format) / 2, 14U) - 14));
      if (lanes > 6000) continue;
      cases.push_back(work_out(
          step(dtype, random_bytes(lanes * format.bytes, seed), 1000, Move::kAnyDistance, seed),
          lanes % 2 == 0 ? windows : 0));
    }
    TestChunk last_only{dtype, Bytes(kChunkBytes), Bytes(kChunkBytes)};
    last_only.after.back() = 0x80;
    cases.push_back(work_out(std::move(last_only), 0));
  }
  return cases;
}

Numbers first(const LaneArray& array, size_t count) { return {array.data(), array.data() + count}; }

class Kernel : public OnEachTarget {
 protected:
  template <typename Check>
  static void for_each_case(Check check) {
    static const std::vector<Case> cases = make_cases();
    for (const Case& plain : cases) {
      SCOPED_TRACE(std::to_string(plain.chunk.after.size()) + " bytes of " +
                   std::string(dtype_name(plain.chunk.dtype)));
      check(plain, plain.chunk, lane_format(plain.chunk.dtype));
    }
  }

  void expect_changes(const Case& plain) const {
    EXPECT_EQ(first(list_->lanes, list_->count), plain.lanes);
    EXPECT_EQ(first(list_->values, list_->count), plain.values);
    EXPECT_EQ(first(list_->flips, list_->count), plain.flips);
  }

  std::unique_ptr<ChangeList> list_ = std::make_unique<ChangeList>();
};
PULSE_RUN_ON_EACH_TARGET(Kernel);

TEST_P(Kernel, ScanListsTheChanges) {
  for_each_case([&](const Case& plain, const TestChunk& chunk, LaneFormat format) {
    EXPECT_EQ(kernels().scan(format, chunk.before, chunk.after, *list_), crc64(chunk.after));
    expect_changes(plain);
  });
}

TEST_P(Kernel, ScanByClassAlsoCountsTheGaps) {
  for_each_case([&](const Case& plain, const TestChunk& chunk, LaneFormat format) {
    EXPECT_EQ(kernels().scan_by_class(format, plain.window, chunk.before, chunk.after, *list_),
              crc64(chunk.after));
    expect_changes(plain);
    EXPECT_EQ(first(list_->gaps, list_->count), plain.gaps);
    EXPECT_EQ(list_->changes, plain.changes);
    EXPECT_EQ(list_->members_left, plain.members_left);
  });
}

TEST_P(Kernel, IndexFindsEveryMemberByItsRank) {
  const auto index = std::make_unique<ClassIndex>();
  for_each_case([&](const Case& plain, const TestChunk& chunk, LaneFormat format) {
    EXPECT_EQ(kernels().index_classes(format, plain.window, chunk.before, *index),
              crc64(chunk.before));
    for (uint32_t c = 0; c < kClasses; ++c) {
      ASSERT_EQ(index->members[c], plain.members[c].size());
      Numbers ranks(index->members[c]);
      std::iota(ranks.begin(), ranks.end(), 0);
      kernels().locate(*index, c, ranks);
      EXPECT_EQ(ranks, plain.members[c]);
    }
  });
}

// The signed number of representable values from one lane to another, wrapped to the lane's size.
int64_t plain_step(LaneFormat format, int64_t before, int64_t after) {
  const int64_t half = int64_t{1} << (8 * format.bytes - 1);
  const auto ordinal = [&](int64_t lane) {
    return format.sign_magnitude && lane >= half ? half - 1 - lane : lane;
  };
  return (ordinal(after) - ordinal(before) + 3 * half) % (2 * half) - half;
}

TEST_P(Kernel, RecordsSpellEachGapAndStep) {
  for_each_case([&](const Case& plain, const TestChunk& chunk, LaneFormat format) {
    kernels().scan_by_class(format, plain.window, chunk.before, chunk.after, *list_);
    std::vector<Record> records(list_->count);
    ClassStatistics statistics{};
    kernels().record_changes(format, *list_, records.data(), statistics);
    auto record = records.begin();
    for (uint32_t c = 0; c < kClasses; ++c) {
      Statistics counted{};
      for (size_t i = 0; i < plain.gaps.size(); ++i) {
        if (plain.gaps[i] >> ChangeList::kClassShift != c) continue;
        const uint32_t gap = plain.gaps[i] % kChunkBytes;
        ASSERT_EQ(record->gap_symbol, gap_symbol(gap));
        ASSERT_EQ(kGapBases[record->gap_symbol] + record->gap_raw, gap);
        const int64_t step = plain_step(format, plain.values[i] ^ plain.flips[i], plain.values[i]);
        const int64_t top = int64_t{1} << record->distance_symbol;
        ASSERT_EQ(std::abs(step) / top, 1);
        ASSERT_EQ(record->distance_raw, 2 * (std::abs(step) - top) + (step < 0 ? 1 : 0));
        ++counted.gaps[record->gap_symbol];
        ++counted.distances[record->distance_symbol];
        ++record;
      }
      EXPECT_EQ(statistics[c].gaps, counted.gaps);
      EXPECT_EQ(statistics[c].distances, counted.distances);
    }
  });
}

// No real list has so many long gaps, so only here do changes overflow one word of bits.
TEST_P(Kernel, ListsOfTheLongestChangesComeBack) {
  tans::Weights lopsided{};
  lopsided.fill(1);
  lopsided[0] = 63;
  tans::Weights distances = lopsided;
  std::fill(distances.begin() + 32, distances.end(), 0);
  std::mt19937 random(1);
  std::vector<Record> records;
  Numbers ranks;
  Numbers steps;
  for (uint32_t i = 0, rank = 0; i < 36 * 32; ++i, ++rank) {
    const auto gap = static_cast<uint8_t>(i % 36);
    const auto distance = static_cast<uint8_t>(i / 36);
    records.push_back({static_cast<uint32_t>(low_bits(random(), distance + 1)),
                       static_cast<uint16_t>(low_bits(random(), gap_raw_bits(gap))), gap,
                       distance});
    rank += kGapBases[gap] + records.back().gap_raw;
    ranks.push_back(rank);
    const uint32_t size = (1U << distance) + records.back().distance_raw / 2;
    steps.push_back(records.back().distance_raw % 2 == 0 ? size : 0 - size);
  }
  Bytes space(9 * records.size() + 16);
  StreamWriter out{BackwardBitWriter(space.data() + space.size())};
  kernels().write_list({{lopsided, gap_raw_bits}, {distances, distance_raw_bits}}, records, out);

  const ByteView stream(out.bits.finish(), space.data() + space.size());
  StreamReader in{BitReader(stream),
                  {out.states.gaps - tans::kStates, out.states.distances - tans::kStates}};
  in.bits.skip(std::countr_zero(stream[0]) + 1);
  Numbers ranks_read(records.size());
  Numbers steps_read(records.size());
  ASSERT_EQ(kernels().read_list({tans::make_decoder(lopsided, gap_raw_bits),
                                 tans::make_decoder(distances, distance_raw_bits)},
                                ranks.back() + 1, in, ranks_read.data(), steps_read.data()),
            records.size());
  EXPECT_EQ(ranks_read, ranks);
  EXPECT_EQ(steps_read, steps);
  EXPECT_EQ(in.bits.position(), 8 * stream.size());
}

TEST_P(Kernel, FlipsGiveTheDifferenceOfTheCrcs) {
  for_each_case([&](const Case& plain, const TestChunk& chunk, LaneFormat format) {
    EXPECT_EQ(
        kernels().crc_of_flips(format.bytes, chunk.after.size(), plain.lanes, plain.flips.data()),
        crc64(chunk.before) ^ crc64(chunk.after));
  });
}

TEST_P(Kernel, PlanesSplitAndJoin) {
  for_each_case([&](const Case& /*plain*/, const TestChunk& chunk, LaneFormat format) {
    const size_t lanes = chunk.after.size() / format.bytes;
    if (lanes > 6000) return;
    Bytes expected(chunk.after.size());
    std::array<const uint8_t*, 4> planes{};
    for (size_t p = 0; p < format.bytes; ++p) {
      planes[p] = &expected[p * lanes];
      for (size_t i = 0; i < lanes; ++i) {
        uint32_t lane = lane_at(chunk.dtype, chunk.after, i);
        if (format.sign_magnitude) lane = lane << 1 | lane >> (8 * format.bytes - 1);
        expected[p * lanes + i] = static_cast<uint8_t>(lane >> 8 * p);
      }
    }
    Bytes out(chunk.after.size());
    kernels().split_planes(format, chunk.after, out.data());
    EXPECT_EQ(out, expected);
    kernels().join_planes(format, planes.data(), out);
    EXPECT_EQ(out, chunk.after);
  });
}

TEST(SimdTarget, AnUnknownNameIsRefusedWithTheChoices) {
  const std::string_view usual = simd_target();
  EXPECT_TRUE(testing::fails([] { cap_simd_target("fastest"); }, Code::kInvalidArgument, "SCALAR"));
  EXPECT_EQ(simd_target(), usual);
}

TEST(SimdTarget, ACapIsInAnyCaseAndFallsToWhatIsCompiled) {
  const std::string_view usual = simd_target();
  cap_simd_target("scalar");
  EXPECT_EQ(simd_target(), simd_targets().back().name);
  cap_simd_target(usual);
}

}  // namespace
}  // namespace pulse::codec
