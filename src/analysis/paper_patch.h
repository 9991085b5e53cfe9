#pragma once

#include <zstd.h>

#include "base/fail.h"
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
  void start(const TensorInfo& tensor, uint64_t first) {
    lane_bytes_ = lane_format(tensor.dtype).bytes;
    columns_ = columns_of(tensor);
    row_start_ = first - first % columns_;
    last_ = first;
  }

  // `first` is the chunk's first lane in the tensor.
  void add(uint64_t first, const codec::ChangeList& changes) {
    const size_t held = count();
    row_gaps_.resize(held + changes.count);
    column_gaps_.resize(held + changes.count);
    values_.insert(values_.end(), changes.values.begin(), changes.values.begin() + changes.count);
    for (size_t i = 0; i < changes.count; ++i) {
      const uint64_t lane = first + changes.lanes[i];
      if (lane - row_start_ >= columns_) {
        const uint64_t rows = (lane - row_start_) / columns_;
        row_gaps_[held + i] = static_cast<uint32_t>(rows);
        last_ = row_start_ += rows * columns_;
      }
      column_gaps_[held + i] = static_cast<uint32_t>(lane - std::exchange(last_, lane));
    }
  }

  [[nodiscard]] size_t count() const { return values_.size(); }

  // Takes the changes so far. More of the same tensor may follow.
  PaperFrame finish() {
    if (count() == 0) return {};
    PaperFrame frame{count(), width_for(row_gaps_, 1), width_for(column_gaps_, 2)};
    fields_.resize(frame.count * (frame.row_bytes + frame.column_bytes + lane_bytes_));
    uint8_t* out = move_out(row_gaps_, frame.row_bytes, fields_.data());
    move_out(values_, lane_bytes_, move_out(column_gaps_, frame.column_bytes, out));
    if (!zstd_) zstd_.reset(ZSTD_createCCtx());
    if (!zstd_) throw std::bad_alloc();
    frame.packed.resize(ZSTD_compressBound(fields_.size()));
    frame.packed.resize(checked(ZSTD_compressCCtx(
        zstd_.get(), frame.packed.data(), frame.packed.size(), fields_.data(), fields_.size(), 1)));
    return frame;
  }

  // Takes only a frame that was made here, of a whole tensor.
  static void apply(const PaperFrame& frame, const MutableTensorView& tensor) {
    if (frame.count == 0) return;
    const unsigned lane_bytes = lane_format(tensor.info.dtype).bytes;
    Bytes fields(frame.count * (frame.row_bytes + frame.column_bytes + lane_bytes));
    checked(
        ZSTD_decompress(fields.data(), fields.size(), frame.packed.data(), frame.packed.size()));
    const uint8_t* in = fields.data();
    const std::vector<uint32_t> row_gaps = take(in, frame.count, frame.row_bytes);
    std::vector<uint32_t> lanes = take(in, frame.count, frame.column_bytes);
    const auto columns = static_cast<uint32_t>(columns_of(tensor.info));
    for (uint32_t i = 0, row = 0, column = 0; i < frame.count; ++i) {
      row += row_gaps[i];
      column = lanes[i] + (row_gaps[i] == 0 ? column : 0);
      lanes[i] = row * columns + column;
    }
    codec::scatter(lane_bytes, lanes, take(in, frame.count, lane_bytes), tensor.data.data());
  }

 private:
  static uint64_t columns_of(const TensorInfo& tensor) {
    return tensor.shape.empty() ? 1 : std::max<uint64_t>(tensor.shape.back(), 1);
  }

  static size_t checked(size_t result) {
    if (ZSTD_isError(result) != 0) fail(Code::kIo, "zstd failed: {}", ZSTD_getErrorName(result));
    return result;
  }

  static unsigned width_for(const std::vector<uint32_t>& numbers, unsigned narrow_bytes) {
    uint32_t all = 0;
    for (const uint32_t number : numbers) all |= number;
    return all >> 8 * narrow_bytes == 0 ? narrow_bytes : 4;
  }

  static uint8_t* move_out(std::vector<uint32_t>& numbers, unsigned width, uint8_t* out) {
    codec::with_lane_type(width, [out, from = std::span(numbers)](auto zero) {
      for (size_t i = 0; i < from.size(); ++i) {
        store(out + i * sizeof(zero), static_cast<decltype(zero)>(from[i]));
      }
    });
    out += numbers.size() * width;
    numbers.clear();
    return out;
  }

  static std::vector<uint32_t> take(const uint8_t*& in, size_t count, unsigned width) {
    std::vector<uint32_t> numbers(count);
    codec::with_lane_type(width, [&](auto zero) {
      for (size_t i = 0; i < count; ++i) numbers[i] = codec::load_lane<decltype(zero)>(in, i);
    });
    in += count * width;
    return numbers;
  }

  unsigned lane_bytes_ = 1;
  uint64_t columns_ = 1;
  uint64_t row_start_ = 0;
  uint64_t last_ = 0;  // The lane from which the next column gap counts.
  std::vector<uint32_t> row_gaps_;
  std::vector<uint32_t> column_gaps_;
  std::vector<uint32_t> values_;
  Bytes fields_;
  std::unique_ptr<ZSTD_CCtx, codec::FreeZstd> zstd_;
};

}  // namespace pulse
