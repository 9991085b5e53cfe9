#pragma once

#include <memory>

#include "base/bytes.h"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

// Stores a run of bytes whose length the reader knows, compressed where that helps.
namespace pulse::codec {

enum class Compressor : uint8_t { kZstd, kLz4 };

struct FreeZstd {
  void operator()(ZSTD_CCtx_s* context) const;
  void operator()(ZSTD_DCtx_s* context) const;
};

class PlaneWriter {
 public:
  void write(Compressor compressor, ByteView plane, ByteWriter& out);
  // How many bytes `write` would add.
  size_t size(Compressor compressor, ByteView plane);

 private:
  // Empty if the plane is better stored raw.
  ByteView pack(Compressor compressor, ByteView plane);
  size_t compress_zstd(ByteView plane);
  size_t compress_lz4(ByteView plane);

  std::unique_ptr<ZSTD_CCtx_s, FreeZstd> zstd_;
  Bytes packed_;
};

class PlaneReader {
 public:
  // Gives a plane of `space.size()` bytes, which lie in `space` or, if stored raw, in the input.
  const uint8_t* read(Compressor compressor, ByteReader& in, MutableByteView space);

 private:
  std::unique_ptr<ZSTD_DCtx_s, FreeZstd> zstd_;
};

}  // namespace pulse::codec
