#pragma once

#include "loco/format.h"

// How a model's tensors are cut into tiles, blocks and segments.
namespace pulse::loco {

struct Tile {
  uint64_t start;     // In the state's arrays.
  uint32_t slice;     // Among its segment's.
  uint32_t in_slice;  // Elements before it.
  uint32_t weights;

  [[nodiscard]] size_t padded() const { return (weights + kCoders - 1) / kCoders * kCoders; }
};
using Block = std::vector<Tile>;

class Grid {
 public:
  void add_tensor(uint64_t weights) {
    const size_t tensor = starts_.size();
    starts_.push_back(size_);
    for (uint64_t begin = 0; begin < weights; begin += kTileWeights) {
      add_tile({tensor, begin, std::min<uint64_t>(begin + kTileWeights, weights)});
    }
  }

  // Positions in the state's arrays, which hold the padding too.
  [[nodiscard]] uint64_t size() const { return size_; }
  [[nodiscard]] uint64_t start(size_t tensor) const { return starts_[tensor]; }

  [[nodiscard]] const std::vector<std::vector<LocoSlice>>& segments() const { return slices_; }
  [[nodiscard]] const std::vector<Block>& blocks(size_t segment) const { return blocks_[segment]; }
  // The positions [first, second) that a segment takes in each of the state's arrays.
  [[nodiscard]] std::pair<uint64_t, uint64_t> extent(size_t segment) const {
    const Tile& last = blocks_[segment].back().back();
    return {blocks_[segment][0][0].start, last.start + last.padded()};
  }

 private:
  void add_tile(const LocoSlice& part) {
    Tile tile{.start = size_, .weights = static_cast<uint32_t>(part.end - part.begin)};
    if (blocks_.empty() || size_ + tile.padded() - block_start_ > kBlockWeights) start_block();
    std::vector<LocoSlice>& slices = slices_.back();
    if (slices.empty() || slices.back().tensor != part.tensor) slices.push_back(part);
    slices.back().end = part.end;
    tile.slice = static_cast<uint32_t>(slices.size() - 1);
    tile.in_slice = static_cast<uint32_t>(part.begin - slices.back().begin);
    blocks_.back().back().push_back(tile);
    size_ += tile.padded();
  }

  void start_block() {
    if (blocks_.empty() || blocks_.back().size() == kSegmentBlocks) {
      blocks_.emplace_back();
      slices_.emplace_back();
    }
    blocks_.back().emplace_back();
    block_start_ = size_;
  }

  uint64_t size_ = 0;
  uint64_t block_start_ = 0;
  std::vector<uint64_t> starts_;
  std::vector<std::vector<LocoSlice>> slices_;
  std::vector<std::vector<Block>> blocks_;
};

}  // namespace pulse::loco
