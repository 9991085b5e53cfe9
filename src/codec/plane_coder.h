#pragma once

#include <memory>

#include "codec/huffman.h"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

// Stores a run of bytes whose length the reader knows, compressed where that helps.
namespace pulse::codec {

// Under kZstd only a plane with repeats goes to zstd, and any other to the Huffman coder.
enum class Compressor : uint8_t { kZstd, kLz4 };

struct FreeZstd {
  void operator()(ZSTD_CCtx_s* context) const;
  void operator()(ZSTD_DCtx_s* context) const;
};

class PlaneWriter {
 public:
  void write(Compressor compressor, ByteView plane, ByteWriter& out);
  // The compressed bytes, until the next call. Empty if the plane is better stored raw.
  ByteView pack(Compressor compressor, ByteView plane);

 private:
  uint8_t* make_room(size_t bytes);
  size_t compress(Compressor compressor, ByteView plane);
  size_t compress_huffman(const HuffmanCode& code, size_t bits, ByteView plane);
  size_t compress_zstd(ByteView plane);
  size_t compress_lz4(ByteView plane);

  HuffmanWriter huffman_;
  std::unique_ptr<ZSTD_CCtx_s, FreeZstd> zstd_;
  Bytes packed_;
};

class PlaneReader {
 public:
  // Gives a plane of `size` bytes. They lie in the input if stored raw, and else in `space`, which
  // grows as needed.
  const uint8_t* read(Compressor compressor, ByteReader& in, size_t size, Bytes& space);

 private:
  HuffmanReader huffman_;
  std::unique_ptr<ZSTD_DCtx_s, FreeZstd> zstd_;
};

}  // namespace pulse::codec
