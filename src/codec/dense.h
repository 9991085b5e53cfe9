#pragma once

#include "codec/codec.h"
#include "codec/plane_coder.h"

// A chunk's dense body: its byte planes, each compressed.
namespace pulse::codec {

class DenseWriter {
 public:
  // The view lasts until the next call.
  ByteView pack(Dtype dtype, ByteView chunk);
  size_t size(Dtype dtype, ByteView chunk) { return pack(dtype, chunk).size(); }

 private:
  // Not zeroed, so that its pages are never touched if all chunks are sparse.
  std::unique_ptr<uint8_t[]> planes_ = std::make_unique_for_overwrite<uint8_t[]>(kChunkBytes);
  PlaneWriter writer_;
  Bytes body_;
};

class DenseReader {
 public:
  void unpack(Dtype dtype, ByteView body, MutableByteView chunk);

 private:
  std::array<Bytes, 4> planes_;
  PlaneReader reader_;
};

}  // namespace pulse::codec
