#include "base/bytes.h"

#include "base/fail.h"
#include "base/sha256.h"
#include "support/testing.h"

namespace pulse::testing {
namespace {

TEST(Bytes, VarintsRoundTripAtEveryWidth) {
  ByteWriter out;
  for (unsigned bits = 0; bits < 64; ++bits) out.varint(~uint64_t{0} >> bits);
  ByteReader in(out.view(), "the test");
  for (unsigned bits = 0; bits < 64; ++bits) EXPECT_EQ(in.varint(), ~uint64_t{0} >> bits);
  EXPECT_EQ(in.remaining(), 0U);
}

TEST(Bytes, ReaderRefusesOverrunsAndHugeCounts) {
  const Bytes endless(11, 0xFF);
  EXPECT_TRUE(fails([&] { ByteReader(endless, "x").varint(); }, Code::kCorrupt, "over 64 bits"));
  const Bytes five{5, 0};
  EXPECT_TRUE(fails([&] { ByteReader(five, "x").sized(); }, Code::kCorrupt, "cut short"));
  EXPECT_TRUE(fails([&] { ByteReader(five, "x").count(1); }, Code::kCorrupt, "cannot fit"));
  EXPECT_TRUE(fails([&] { ByteReader(five, "x").expect_end(); }, Code::kCorrupt, "spare"));
}

TEST(Bytes, HexHasOneSpelling) {
  EXPECT_EQ(from_hex("00ff"), (Bytes{0, 255}));
  EXPECT_FALSE(from_hex("00FF"));
  EXPECT_FALSE(from_hex("0"));
}

TEST(Sha256, MatchesTheStandardsExample) {
  EXPECT_EQ(to_hex(sha256(view_of("abc"))),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

TEST(Quote, EscapesControlCharacters) { EXPECT_EQ(quote("a\x1b\n"), "'a\\x1b\\x0a'"); }

}  // namespace
}  // namespace pulse::testing
