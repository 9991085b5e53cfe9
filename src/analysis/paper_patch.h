#pragma once

#include "codec/kernels.h"
#include "codec/plane_coder.h"

// The paper's patch, as a baseline to size and time: for each changed weight its row gap as uint8,
// its column gap as uint16 and its new value, under zstd level 1. Nothing stores it.
namespace pulse {

struct PaperFrame {
  size_t count = 0;
  unsigned row_bytes = 0;  // Four, if a gap does not fit the narrow type.
  unsigned column_bytes = 0;
  Bytes packed;
};

class PaperWriter {
 public:
  // Changes will come in order, from lane `first` of the tensor.
  void start(const TensorInfo& tensor, uint64_t first);
  // `first` is the chunk's first lane in the tensor.
  void add(uint64_t first, const codec::ChangeList& changes);
  [[nodiscard]] size_t count() const { return values_.size(); }
  // Takes the changes so far. More of the same tensor may follow.
  PaperFrame finish();

 private:
  unsigned lane_bytes_ = 1;
  uint64_t columns_ = 1;
  uint64_t row_start_ = 0;
  uint64_t last_ = 0;  // The lane from which the next column gap counts.
  std::vector<uint32_t> row_gaps_;
  std::vector<uint32_t> column_gaps_;
  std::vector<uint32_t> values_;
  Bytes fields_;
  std::unique_ptr<ZSTD_CCtx_s, codec::FreeZstd> zstd_;
};

// Takes only a frame that was made here, of a whole tensor.
void apply_paper_frame(const PaperFrame& frame, const MutableTensorView& tensor);

}  // namespace pulse
