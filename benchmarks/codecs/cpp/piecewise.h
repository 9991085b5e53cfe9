#pragma once

#include <zstd.h>

#include <array>

#include "analysis/trial.h"
#include "base/sha256.h"

namespace pulse::bench {

// Whole rows of a tensor, few enough that every pass after the first finds them in the cache.
struct Piece {
  size_t tensor = 0;
  Dtype dtype = Dtype::kU8;
  uint32_t columns = 1;
  size_t offset = 0;
  size_t size = 0;

  // What a method keeps of it. Only the frames count towards a patch's size.
  std::array<Bytes, 2> frames;
  size_t changes = 0;
  std::array<unsigned, 2> gap_bytes{};
  Hash hash{};
};

// One thread's zstd contexts and buffers, each large enough for any piece.
class Scratch {
 public:
  Scratch();
  // At level 1. `frame` keeps its capacity.
  void compress(ByteView plain, Bytes& frame);
  // Returns the size that it wrote.
  size_t decompress(ByteView frame, MutableByteView plain);

  std::vector<uint32_t> positions;
  std::vector<uint32_t> row_gaps;
  std::vector<uint32_t> gaps;
  Bytes fields;

 private:
  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> compressor_;
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> decompressor_;
  Bytes packed_;
};

// Shares the pieces among threads, and keeps all its memory from round to round.
class PiecewiseMethod : public Method {
 public:
  uint64_t diff(std::span<const TensorView> before, std::span<const TensorView> after,
                const RunOptions& run) final;
  void stage(std::span<const MutableTensorView> weights, const RunOptions& run) override;

 protected:
  virtual void encode(ByteView before, ByteView after, Piece& piece, Scratch& scratch) = 0;
  virtual void decode(const Piece& piece, MutableByteView weights, Scratch& scratch) = 0;

  std::vector<Piece> pieces_;

 private:
  std::vector<Scratch> scratch_;
};

}  // namespace pulse::bench
