#pragma once

#include "loco/grid.h"
#include "loco/kernels.h"

// One block's sent values to bytes and back, a tile at a time. Both classes can be used again.
namespace pulse::loco {

// The fields of a block that is neither dense nor empty.
struct SparseBlock {
  ByteView thresholds;  // Two bytes for each tile, or none.
  BlockCode code;
  ByteView words;
  CoderStates coders;
};

Bytes write_sparse_block(const SparseBlock& fields);
// Throws kCorrupt.
SparseBlock read_sparse_block(ByteView bytes, const Coding& coding, size_t tiles);

// What reading a whole block found.
struct BlockEnd {
  bool fits;         // Every word was used, and every coder ended where a writer starts.
  uint64_t largest;  // The bits of the largest magnitude.
};
// Throws kCorrupt.
void check_block_end(const BlockEnd& end);

class BlockWriter {
 public:
  BlockWriter();
  ~BlockWriter();

  void start(const Coding& coding);
  // Takes what passes the gate, and returns the bits of the largest |s|.
  uint32_t add(const Tile& tile, const Gate& gate, const TileInput& input);
  LocoMessage finish();

 private:
  struct Buffers;

  Bytes write_sparse();

  Coding coding_;
  const Kernels* simd_ = nullptr;
  std::unique_ptr<Buffers> buffers_;
  std::vector<Selection::Place> tile_starts_;
  ByteWriter per_tile_;  // The thresholds, or in a dense block the values.
  uint64_t dense_entries_ = 0;
};

// Throws kCorrupt. The bytes may come from anyone.
class BlockReader {
 public:
  void start(const Coding& coding, const Block& block, ByteView bytes);
  // Adds the next tile's values to `total`, or with null only checks them.
  void read(const Tile& tile, const float* theta, float* total);
  // For a replica's own message, in place of `read`: the threshold that the next tile was sent
  // with.
  uint32_t next_threshold();
  // Throws kCorrupt for damage that shows only at the block's end.
  void finish() const;

 private:
  Coding coding_;
  const Kernels* simd_ = nullptr;
  bool is_empty_ = true;
  ByteReader per_tile_{{}, ""};
  BlockCode code_;
  ReadCursor cursor_{};
  uint64_t largest_ = 0;  // The bits of the largest magnitude so far.
};

}  // namespace pulse::loco
