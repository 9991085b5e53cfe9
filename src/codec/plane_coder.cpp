#include "codec/plane_coder.h"

#define ZSTD_STATIC_LINKING_ONLY  // For the number of one parameter; the shared library takes it.
#include <lz4.h>
#include <zstd.h>

#include <new>

#include "base/fail.h"

namespace pulse::codec {
namespace {

// Planes have skewed bytes and few repeats, and a chance match costs more than its literals. So the
// search takes long strides, which still find runs of zeros, and Huffman coding does the work.
ZSTD_CCtx* make_huffman_context() {
  ZSTD_CCtx* context = ZSTD_createCCtx();
  if (context == nullptr) throw std::bad_alloc();
  // A zstd that refuses one of these still writes valid frames.
  ZSTD_CCtx_setParameter(context, ZSTD_c_strategy, ZSTD_fast);
  ZSTD_CCtx_setParameter(context, ZSTD_c_targetLength, 256);
  ZSTD_CCtx_setParameter(context, ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context, ZSTD_c_hashLog, 8);
  ZSTD_CCtx_setParameter(context, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
  ZSTD_CCtx_setParameter(context, ZSTD_c_contentSizeFlag, 0);
  return context;
}

}  // namespace

void FreeZstd::operator()(ZSTD_CCtx* context) const { ZSTD_freeCCtx(context); }
void FreeZstd::operator()(ZSTD_DCtx* context) const { ZSTD_freeDCtx(context); }

size_t PlaneWriter::compress_zstd(ByteView plane) {
  if (!zstd_) zstd_.reset(make_huffman_context());
  packed_.resize(std::max(packed_.size(), ZSTD_compressBound(plane.size())));
  const size_t size =
      ZSTD_compress2(zstd_.get(), packed_.data(), packed_.size(), plane.data(), plane.size());
  if (ZSTD_isError(size) != 0)
    fail(Code::kIo, "zstd failed to compress: {}", ZSTD_getErrorName(size));
  return size;
}

size_t PlaneWriter::compress_lz4(ByteView plane) {
  const int bound = LZ4_compressBound(static_cast<int>(plane.size()));
  packed_.resize(std::max(packed_.size(), static_cast<size_t>(bound)));
  return static_cast<size_t>(LZ4_compress_default(text_of(plane).data(),
                                                  reinterpret_cast<char*>(packed_.data()),
                                                  static_cast<int>(plane.size()), bound));
}

ByteView PlaneWriter::pack(Compressor compressor, ByteView plane) {
  const size_t size = compressor == Compressor::kZstd ? compress_zstd(plane) : compress_lz4(plane);
  return {packed_.data(), size + 2 < plane.size() ? size : 0};
}

void PlaneWriter::write(Compressor compressor, ByteView plane, ByteWriter& out) {
  if (plane.empty()) return;
  const ByteView packed = pack(compressor, plane);
  out.varint(packed.size());
  out.raw(packed.empty() ? plane : packed);
}

size_t PlaneWriter::size(Compressor compressor, ByteView plane) {
  if (plane.empty()) return 0;
  const ByteView packed = pack(compressor, plane);
  ByteWriter length;
  length.varint(packed.size());
  return length.size() + (packed.empty() ? plane : packed).size();
}

const uint8_t* PlaneReader::read(Compressor compressor, ByteReader& in, MutableByteView space) {
  if (space.empty()) return space.data();
  const ByteView packed = in.raw(in.varint_at_most(space.size(), "a compressed plane's size"));
  if (packed.empty()) return in.raw(space.size()).data();
  size_t size = 0;  // An error from either library is a number far over any plane's size.
  if (compressor == Compressor::kZstd) {
    if (!zstd_) zstd_.reset(ZSTD_createDCtx());
    if (!zstd_) throw std::bad_alloc();
    size =
        ZSTD_decompressDCtx(zstd_.get(), space.data(), space.size(), packed.data(), packed.size());
  } else {
    size = static_cast<size_t>(
        LZ4_decompress_safe(text_of(packed).data(), reinterpret_cast<char*>(space.data()),
                            static_cast<int>(packed.size()), static_cast<int>(space.size())));
  }
  if (size != space.size()) {
    fail(Code::kCorrupt, "a byte plane does not decompress to its {} bytes", space.size());
  }
  return space.data();
}

}  // namespace pulse::codec
