#include "codec/crc64.h"
#include "codec/fixtures.h"
#include "support/testing.h"

namespace pulse::codec {
namespace {

using testing::fails;

TEST(Damage, APayloadCutShortOrWithSpareBytesIsRefused) {
  const std::vector<TestChunk> small = {mixed_group()[4], mixed_group()[5]};
  for (const Id id : kIds) {
    Bytes payload = encode(id, small);
    for (size_t size = 0; size < payload.size(); ++size) {
      EXPECT_TRUE(fails([&] { decode(id, ByteView(payload).first(size), small); }, Code::kCorrupt))
          << size;
    }
    payload.push_back(0);
    EXPECT_TRUE(fails([&] { decode(id, payload, small); }, Code::kCorrupt, "spare"));
  }
}

// A payload has no checksum of its own. What matters is that the CRCs, which `decode` checks, are
// always those of the bytes that come out: the container then sees the damage.
TEST(Damage, AFlippedBitIsRefusedOrReportedTruly) {
  std::vector<TestChunk> chunks = mixed_group();
  chunks.erase(chunks.begin());
  for (const Id id : kSparseIds) {
    Bytes payload = encode(id, chunks);
    size_t refused = 0;
    for (size_t bit = 0; bit < 8 * payload.size(); ++bit) {
      payload[bit / 8] ^= 1U << bit % 8;
      try {
        decode(id, payload, chunks);
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), Code::kCorrupt) << error.what();
        ++refused;
      }
      payload[bit / 8] ^= 1U << bit % 8;
    }
    EXPECT_GT(refused, 0);
    EXPECT_LT(refused, 8 * payload.size());
  }
}

TEST(Damage, AWrongBaseIsRefusedOrShowsInTheCrc) {
  const TestChunk chunk = mixed_group().front();
  const Bytes payload = encode(Id::kContext, {chunk});
  const auto decoder = GroupDecoder::make(Id::kContext, payload, shapes_of({chunk}));
  Workspace workspace;
  EXPECT_TRUE(fails([&] { decoder->decode_sparse(0, weights(chunk.dtype, 2100, 9), workspace); },
                    Code::kCorrupt, "the base is wrong"));
  Bytes same_classes = chunk.before;
  same_classes[0] ^= 1;
  EXPECT_NE(decoder->decode_sparse(0, same_classes, workspace).crcs.after, crc64(chunk.after));
}

::testing::AssertionResult refused(Id id, const Bytes& payload, std::string_view words,
                                   Dtype dtype = Dtype::kU8, size_t bytes = 8) {
  return fails(
      [&] {
        decode(id, payload, {{dtype, Bytes(bytes), Bytes(bytes)}});
      },
      Code::kCorrupt, words);
}

TEST(Damage, BadGroupsAreRefusedByName) {
  const auto make = [](Id id, const std::vector<ChunkShape>& shapes, size_t payload_bytes = 1) {
    return [=] { GroupDecoder::make(id, Bytes(payload_bytes, 4), shapes); };
  };
  const ChunkShape byte{Dtype::kU8, 1};
  EXPECT_TRUE(fails(make(static_cast<Id>(kIdCount), {byte}), Code::kUnsupported, "upgrade"));
  EXPECT_TRUE(fails(make(Id::kContext, {}), Code::kCorrupt, "0 chunks"));
  EXPECT_TRUE(fails(make(Id::kContext, std::vector(4097, byte)), Code::kCorrupt, "4097 chunks"));
  EXPECT_TRUE(fails(make(Id::kContext, {byte}, kMaxPayloadBytes + 1), Code::kCorrupt, "16777217"));
  for (const uint32_t bytes : {0U, 3U, uint32_t{kChunkBytes} + 2}) {
    EXPECT_TRUE(fails(make(Id::kContext, {{Dtype::kBF16, bytes}}), Code::kCorrupt, "not a chunk"));
  }
}

TEST(Damage, BadDirectoriesAreRefusedByName) {
  EXPECT_TRUE(refused(Id::kContext, {0 << 2 | 1}, "bad entry"));
  EXPECT_TRUE(refused(Id::kContext, {1 << 2 | 3}, "bad entry"));
  EXPECT_TRUE(refused(Id::kContext, {2 << 2 | 0}, "bad entry"));
  EXPECT_TRUE(refused(Id::kDense, {1 << 2 | 0}, "bad entry"));
  EXPECT_TRUE(refused(Id::kContext, {0xFF, 0xFF, 0xFF, 0xFF, 0x7F}, "over the limit"));
}

TEST(Damage, BadPlanesAreRefusedByName) {
  EXPECT_TRUE(refused(Id::kDense, {1 << 2 | 2, 9}, "a compressed plane's size"));
  EXPECT_TRUE(refused(Id::kDense, {3 << 2 | 2, 2, 0xAA, 0xBB}, "does not decompress"));
  EXPECT_TRUE(refused(Id::kValuesLz4, {3 << 2 | 1, 2, 0x10, 7}, "does not decompress"));
}

TEST(Damage, BadValuesAreRefusedByName) {
  EXPECT_TRUE(refused(Id::kValuesZstd, {9 << 2 | 1}, "cannot list 9 values"));
  EXPECT_TRUE(refused(Id::kValuesZstd, {1 << 2 | 1}, "cannot list 1 values", Dtype::kI64));
  EXPECT_TRUE(refused(Id::kValuesZstd, {1 << 2 | 1, 0, 8, 0, 0, 0, 0, 0, 1}, "past its end"));

  ByteWriter huge;
  for (int i = 0; i < 4; ++i) huge.varint(kChunkBytes << 2 | 1);
  const std::vector<ChunkShape> shapes(4, {Dtype::kU8, kChunkBytes});
  EXPECT_TRUE(fails([&] { GroupDecoder::make(Id::kValuesZstd, huge.view(), shapes); },
                    Code::kCorrupt, "over the limit of 786432"));
}

// One sparse chunk, from the fields of its model as (value, bits), and its stream.
Bytes context_payload(const std::vector<std::pair<uint32_t, unsigned>>& model, Bytes stream = {1}) {
  BitWriter bits;
  for (const auto& [value, count] : model) bits.write(value, count);
  ByteWriter out;
  out.varint(stream.size() << 2 | 1);
  out.raw(bits.view());
  out.raw(stream);
  return out.take();
}

TEST(Damage, BadModelsAndStreamsAreRefusedByName) {
  const Id id = Id::kContext;
  EXPECT_TRUE(refused(id, context_payload({{9, 8}, {8, 8}}), "from 9 to 8", Dtype::kBF16));
  EXPECT_TRUE(refused(id, context_payload({{9, 8}, {241, 8}}), "from 9 to 241", Dtype::kBF16));
  EXPECT_TRUE(refused(id, context_payload({{1, 1}, {38, 6}}), "38 symbols"));
  EXPECT_TRUE(refused(id, context_payload({{1, 1}, {1, 6}, {0b010, 3}, {9, 6}}), "9 symbols"));
  EXPECT_TRUE(refused(id, context_payload({{1, 1}, {0, 6}}), "symbol in use"));
  EXPECT_TRUE(refused(id, context_payload({{1, 1}, {1, 6}, {0b110, 3}}), "out of range"));
  EXPECT_TRUE(refused(id, context_payload({{1, 1}, {1, 6}, {0, 16}}), "out of range"));
  EXPECT_TRUE(refused(id, context_payload({{0, 1}}, {0}), "bad start"));
  EXPECT_TRUE(
      refused(id, context_payload({{0, 8}, {2, 8}, {0, 18}}, {0b111}), "bad start", Dtype::kBF16));
  EXPECT_TRUE(refused(id, context_payload({{0, 1}}, {0x20, 0, 0, 0}), "do not fit"));
  EXPECT_TRUE(refused(id, context_payload({{0, 1}}, {0x60, 0, 0}), "do not fit"));
}

}  // namespace
}  // namespace pulse::codec
