#include "codec/dense.h"

#include "codec/kernels.h"

namespace pulse::codec {

ByteView DenseWriter::pack(Dtype dtype, ByteView chunk) {
  const LaneFormat format = lane_format(dtype);
  const size_t lanes = chunk.size() / format.bytes;
  kernels().split_planes(format, chunk, planes_.get());
  body_ = {};
  for (size_t plane = format.bytes; plane-- > 0;) {
    writer_.write(Compressor::kZstd, {&planes_[plane * lanes], lanes}, body_);
  }
  return body_.view();
}

void DenseReader::unpack(Dtype dtype, ByteView body, MutableByteView chunk) {
  const LaneFormat format = lane_format(dtype);
  const size_t lanes = chunk.size() / format.bytes;
  ByteReader in(body, "a dense chunk");
  std::array<const uint8_t*, 4> planes{};
  for (size_t plane = format.bytes; plane-- > 0;) {
    planes[plane] = reader_.read(Compressor::kZstd, in, {&planes_[plane * lanes], lanes});
  }
  in.expect_end();
  kernels().join_planes(format, planes.data(), chunk);
}

}  // namespace pulse::codec
