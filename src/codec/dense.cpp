#include "codec/dense.h"

#include "codec/kernels.h"

namespace pulse::codec {

ByteView DenseWriter::pack(Dtype dtype, ByteView chunk) {
  const LaneFormat format = lane_format(dtype);
  const size_t lanes = chunk.size() / format.bytes;
  kernels().split_planes(format, chunk, planes_.get());
  body_.clear();
  for (size_t number = format.bytes; number-- > 0;) {
    const ByteView plane(&planes_[number * lanes], lanes);
    const ByteView packed = writer_.pack(Compressor::kZstd, plane);
    ByteWriter size;
    size.varint(packed.size());
    for (const ByteView bytes : {size.view(), packed.empty() ? plane : packed}) {
      body_.insert(body_.end(), bytes.begin(), bytes.end());
    }
  }
  return body_;
}

void DenseReader::unpack(Dtype dtype, ByteView body, MutableByteView chunk) {
  const LaneFormat format = lane_format(dtype);
  const size_t lanes = chunk.size() / format.bytes;
  ByteReader in(body, "a dense chunk");
  std::array<const uint8_t*, 4> planes{};
  for (size_t plane = format.bytes; plane-- > 0;) {
    planes[plane] = reader_.read(Compressor::kZstd, in, lanes, planes_[plane]);
  }
  in.expect_end();
  kernels().join_planes(format, planes.data(), chunk);
}

}  // namespace pulse::codec
