#include <cstdlib>
#include <random>

#include "codec/crc64.h"
#include "codec/kernels.h"
#include "pulse/error.h"

// An input is a byte that picks the codec and instruction set, a byte that counts the chunks, each
// chunk's dtype (1 byte) and elements less one (2 bytes), and a payload. The payload is decoded,
// and then also used as edits to the old weights, which must round-trip.
namespace pulse::codec {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

// The top byte of each 16-bit lane clusters as that of trained weights does.
Bytes old_bytes(size_t size) {
  static const Bytes pool = [] {
    std::mt19937 random(1);
    Bytes bytes(kChunkBytes);
    for (size_t i = 0; i < bytes.size(); ++i) {
      const auto bits = static_cast<uint32_t>(random());
      bytes[i] =
          static_cast<uint8_t>(i % 2 == 0 ? bits : (bits & 0x80) | (60 - std::countl_zero(bits)));
    }
    return bytes;
  }();
  return bytes_of(ByteView(pool).first(size));
}

// Whatever the payload, no lane is out of range or listed twice, the CRCs are true, and
// patching in place gives the same bytes.
Bytes decode_chunk(const GroupDecoder& decoder, size_t chunk, ChunkShape shape) {
  static Workspace workspace;
  Bytes bytes = old_bytes(shape.bytes);
  if (decoder.mode(chunk) == ChunkMode::kDense) decoder.decode_dense(chunk, bytes, workspace);
  if (decoder.mode(chunk) != ChunkMode::kSparse) return bytes;
  const unsigned lane_bytes = lane_format(shape.dtype).bytes;
  const Changes changes = decoder.decode_sparse(chunk, bytes, workspace);
  std::vector<bool> listed(bytes.size() / lane_bytes);
  for (const uint32_t lane : changes.lanes) {
    require(lane < listed.size() && !listed[lane]);
    listed[lane] = true;
  }
  require(changes.crcs.before == crc64(bytes));
  scatter(lane_bytes, changes.lanes, changes.values, bytes.data());
  require(changes.crcs.after == crc64(bytes));
  Bytes in_place = old_bytes(shape.bytes);
  decoder.apply_sparse(chunk, in_place, workspace);
  require(in_place == bytes);
  return bytes;
}

void decode_any(Id id, ByteView payload, const std::vector<ChunkShape>& shapes) {
  try {
    const auto decoder = GroupDecoder::make(id, payload, shapes);
    for (size_t i = 0; i < shapes.size(); ++i) decode_chunk(*decoder, i, shapes[i]);
  } catch (const Error& error) {
    require(error.code() == Code::kCorrupt);
  }
}

// `edits` are pairs of a number of bytes to skip and bits to flip.
void round_trip(Id id, ByteView edits, ChunkShape shape) {
  static const std::array encoders = {
      GroupEncoder::make(Id::kDense), GroupEncoder::make(Id::kContext),
      GroupEncoder::make(Id::kValuesZstd), GroupEncoder::make(Id::kValuesLz4)};
  const Bytes before = old_bytes(shape.bytes);
  Bytes after = before;
  for (size_t i = 0, offset = 0; i + 1 < edits.size(); i += 2) {
    offset = (offset + edits[i]) % after.size();
    after[offset] ^= edits[i + 1];
  }
  GroupEncoder& encoder = *encoders[static_cast<size_t>(id)];
  encoder.add(shape.dtype, id == Id::kDense ? ByteView() : before, after, nullptr);
  const Bytes payload = encoder.finish();
  require(decode_chunk(*GroupDecoder::make(id, payload, {shape}), 0, shape) == after);
}

void run(ByteView input) {
  if (input.size() < 2) return;
  const auto id = static_cast<Id>(input[0] % kIdCount);
  cap_simd_target(simd_targets()[input[0] / kIdCount % simd_targets().size()].name);
  std::vector<ChunkShape> shapes(1 + input[1] % 8);
  input = input.subspan(2);
  for (ChunkShape& shape : shapes) {
    if (input.size() < 3) return;
    shape.dtype = static_cast<Dtype>(input[0] % kDtypeCount);
    const uint32_t bytes = (1U + load<uint16_t>(&input[1])) * element_bytes(shape.dtype);
    shape.bytes = std::min<uint32_t>(bytes, kChunkBytes);
    input = input.subspan(3);
  }
  decode_any(id, input, shapes);
  if (shapes.size() == 1) round_trip(id, input, shapes[0]);
}

}  // namespace
}  // namespace pulse::codec

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pulse::codec::run({data, size});
  return 0;
}
