#include <numeric>

#include "codec/fixtures.h"
#include "codec/plane_coder.h"
#include "codec/plane_survey.h"
#include "support/testing.h"

namespace pulse::codec {
namespace {

Bytes stored_plane(ByteView plane) {
  ByteWriter out;
  PlaneWriter().write(Compressor::kZstd, plane, out);
  return out.take();
}

// From a buffer of the exact size, so that a sanitizer sees any read past its end.
Bytes restored_plane(ByteView stored, size_t size) {
  const Bytes exact = bytes_of(stored);
  ByteReader in(exact, "a plane");
  Bytes space;
  Bytes plane = bytes_of({PlaneReader().read(Compressor::kZstd, in, size, space), size});
  in.expect_end();
  return plane;
}

// Bytes `first`, `first + stride` and so on, each `ratio` times as common as the one before.
Bytes skewed_plane(size_t size, unsigned symbols, double ratio, unsigned first = 0,
                   unsigned stride = 1) {
  std::vector<double> odds(symbols, 1);
  for (size_t i = 1; i < symbols; ++i) odds[i] = odds[i - 1] * ratio;
  std::discrete_distribution<unsigned> draw(odds.begin(), odds.end());
  std::mt19937_64 random(size);
  Bytes plane(size);
  for (uint8_t& byte : plane) byte = static_cast<uint8_t>(first + draw(random) * stride);
  return plane;
}

ByteCounts plain_counts(ByteView plane) {
  ByteCounts counts{};
  for (const uint8_t byte : plane) ++counts[byte];
  return counts;
}

double entropy_bytes(ByteView plane) {
  double bits = 0;
  for (const double count : plain_counts(plane)) {
    if (count > 0) bits += count * std::log2(static_cast<double>(plane.size()) / count);
  }
  return bits / 8;
}

// Whatever the writer would choose, and however large the result.
Bytes huffman_coded(ByteView plane) {
  const Alphabet alphabet = Alphabet::of(plane);
  const HuffmanCode code = alphabet.varying == 0 ? HuffmanCode::flat(alphabet)
                                                 : HuffmanCode::fit(alphabet, plain_counts(plane));
  size_t bits = 0;
  for (const uint8_t byte : plane) bits += code.lengths[byte];
  Bytes coded(HuffmanWriter::bound(bits));
  const uint8_t* end = HuffmanWriter().write(code, plane, coded.data());
  return bytes_of({coded.data(), end});
}

Bytes huffman_decoded(const Bytes& coded, size_t size) {
  ByteReader in(coded, "a plane");
  Bytes plane;
  HuffmanReader().read(in, size, plane);
  in.expect_end();
  plane.resize(size);
  return plane;
}

class Plane : public OnEachTarget {};
PULSE_RUN_ON_EACH_TARGET(Plane);

TEST_P(Plane, EveryShapeOfCodeRoundTripsAndMatchesThePlainestTarget) {
  for (const size_t size : {1, 2, 7, 8, 9, 63, 64, 65, 127, 128, 129, 1000, 9001}) {
    for (const unsigned symbols : {1, 2, 3, 4, 8, 17, 32, 64, 100, 128, 256}) {
      for (const double ratio : {1.0, 0.97, 0.6}) {
        const Bytes plane = skewed_plane(size, symbols, ratio, 250, symbols % 3 == 1 ? 7 : 1);
        const Bytes coded = huffman_coded(plane);
        const Bytes stored = stored_plane(plane);
        ASSERT_EQ(huffman_decoded(coded, size), plane) << symbols << " at " << ratio;
        ASSERT_EQ(restored_plane(stored, size), plane) << symbols << " at " << ratio;
        cap_simd_target(target_names().back());
        ASSERT_EQ(huffman_coded(plane), coded);
        ASSERT_EQ(stored_plane(plane), stored);
        cap_simd_target(GetParam());
      }
    }
  }
}

TEST_P(Plane, CountsAreExact) {
  for (const unsigned first : {0, 100, 250}) {
    for (const double ratio : {0.001, 0.5, 0.99}) {
      const Bytes plane = skewed_plane(40001, 200, ratio, first);
      EXPECT_EQ(count_bytes(plane, PlaneSample(plane)), plain_counts(plane));
    }
  }
}

TEST_P(Plane, TheWorkedExampleIsWrittenAsDocumented) {
  const Bytes plane = from_hex("7978797a7b7979787a79797978797b79").value();
  EXPECT_EQ(to_hex(stored_plane(plane)), "0a0003780201139a51560a");
}

TEST_P(Plane, AFlippedBitIsRefusedOrGivesOtherBytes) {
  const Bytes plane = skewed_plane(333, 40, 0.9, 100);
  Bytes coded = huffman_coded(plane);
  for (size_t bit = 0; bit < 8 * coded.size(); ++bit) {
    coded[bit / 8] ^= 1U << bit % 8;
    try {
      EXPECT_NE(huffman_decoded(coded, plane.size()), plane) << bit;
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), Code::kCorrupt) << error.what();
    }
    coded[bit / 8] ^= 1U << bit % 8;
  }
}

TEST(Planes, CountsThatWantLongCodesGetTheLongestAllowed) {
  Bytes plane;
  for (size_t byte = 0, count = 1, next = 2; byte < 22; ++byte) {
    plane.insert(plane.end(), count, static_cast<uint8_t>(byte));
    next += std::exchange(count, next);
  }
  const HuffmanCode code = HuffmanCode::fit(Alphabet::of(plane), plain_counts(plane));
  EXPECT_LE(*std::max_element(code.lengths.begin(), code.lengths.end()), kMaxCodeLength);
  EXPECT_EQ(huffman_decoded(huffman_coded(plane), plane.size()), plane);
}

TEST(Planes, IndependentBytesTakeAboutTheirEntropy) {
  constexpr size_t kSize = 128 * kKiB;
  for (const Bytes& plane : {skewed_plane(kSize, 30, 0.5, 97), skewed_plane(kSize, 256, 0.98),
                             skewed_plane(kSize, 128, 1, 1, 2), skewed_plane(kSize, 2, 1, 0, 128),
                             skewed_plane(kSize, 256, 1)}) {
    EXPECT_LT(stored_plane(plane).size(), entropy_bytes(plane) * 1.007);
  }
}

TEST(Planes, RunsAndTablesShrinkBelowAnyPrefixCode) {
  constexpr size_t kSize = 128 * kKiB;
  Bytes counting(kSize);
  std::iota(counting.begin(), counting.end(), uint8_t{0});
  Bytes few_rows = skewed_plane(kSize, 256, 1);
  std::fill(few_rows.begin() + kSize / 32, few_rows.end(), 0);
  for (const auto& [plane, limit] :
       {std::pair{Bytes(kSize, 7), size_t{5}}, {counting, kSize / 100}, {few_rows, kSize / 25}}) {
    const Bytes stored = stored_plane(plane);
    EXPECT_LT(stored.size(), limit);
    EXPECT_EQ(restored_plane(stored, kSize), plane);
  }
}

TEST(Planes, BadHuffmanCodesAreRefusedByName) {
  const auto refuses = [](const Bytes& stored, std::string_view words) {
    return testing::fails([&] { restored_plane(stored, 12); }, Code::kCorrupt, words);
  };
  ASSERT_EQ(restored_plane(Bytes{6, 0, 1, 2, 0x11, 0xFF, 0x0F}, 12), Bytes(12, 3));
  EXPECT_TRUE(refuses({6, 0, 1, 3, 0x11, 0xFF, 0x0F}, "both fixed and varying"));
  EXPECT_TRUE(refuses({6, 0, 1, 2, 0x12, 0xFF, 0x0F}, "do not add up"));
  EXPECT_TRUE(refuses({6, 0, 3, 0, 0x31, 0xFF, 0x0F}, "do not add up"));
  EXPECT_TRUE(refuses({6, 0, 1, 2, 0x21, 0xFF, 0x0F}, "do not add up"));
  EXPECT_TRUE(refuses({6, 0, 1, 2, 0x11, 0xFF, 0x1F}, "spare bits"));
  EXPECT_TRUE(refuses({5, 0, 1, 2, 0x11, 0xFF}, "a Huffman-coded plane"));
  EXPECT_TRUE(refuses({7, 0, 1, 2, 0x11, 0xFF, 0x0F, 0}, "spare"));
}

}  // namespace
}  // namespace pulse::codec
