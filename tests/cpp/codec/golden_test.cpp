#include <fstream>

#include "codec/fixtures.h"

// The golden payloads pin the format, and are never written again. The reference decoder in
// tests/python reads the same files. A line of chunks.txt is a dtype and the chunk's bytes in
// new.bin and in old.bin.
namespace pulse::codec {
namespace {

std::ifstream open_golden(const std::string& name) {
  return std::ifstream(PULSE_TESTS_DIR "/cpp/codec/golden/" + name, std::ios::binary);
}

Bytes take(std::istream& in, size_t size) {
  Bytes bytes(size);
  in.read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(size));
  bytes.resize(in.gcount());
  return bytes;
}

class Golden : public OnEachTarget {};
PULSE_RUN_ON_EACH_TARGET(Golden);

TEST_P(Golden, PayloadsDecode) {
  std::ifstream list = open_golden("chunks.txt");
  std::ifstream before = open_golden("old.bin");
  std::ifstream after = open_golden("new.bin");
  std::vector<TestChunk> chunks;
  std::string dtype;
  for (size_t new_bytes = 0, old_bytes = 0; list >> dtype >> new_bytes >> old_bytes;) {
    chunks.push_back({parse_dtype(dtype).value(), take(before, old_bytes), take(after, new_bytes)});
  }
  for (const Id id : kIds) {
    std::ifstream payload = open_golden("codec" + std::to_string(static_cast<int>(id)) + ".bin");
    EXPECT_TRUE(decodes(id, take(payload, 64 * kKiB), chunks));
  }
}

TEST_P(Golden, TheWorkedExampleIsWrittenAsDocumented) {
  const TestChunk chunk{
      Dtype::kBF16,
      from_lanes(Dtype::kBF16, {0x3F80, 0x3C10, 0x3F81, 0xBC20, 0x3C30, 0xBF82, 0x3C40, 0x3F83}),
      from_lanes(Dtype::kBF16, {0x3F80, 0x3C10, 0x3F81, 0xBC21, 0x3C35, 0xBF82, 0x3C40, 0x3F83})};
  EXPECT_EQ(to_hex(encode(Id::kDense, {chunk})), "4a007f787f78787f787f00002002436a058006");
  EXPECT_EQ(to_hex(encode(Id::kContext, {chunk})), "05f3707000055dc80b0080010038");
  EXPECT_EQ(to_hex(encode(Id::kValuesZstd, {chunk})), "057200030000000000000000787800436a");
  EXPECT_EQ(to_hex(encode(Id::kValuesLz4, {chunk})), "057200030000000000000000787800436a");
}

}  // namespace
}  // namespace pulse::codec
