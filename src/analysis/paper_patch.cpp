#include "analysis/paper_patch.h"

#include <zstd.h>

#include "base/fail.h"

namespace pulse {
namespace {

uint64_t columns_of(const TensorInfo& tensor) {
  return tensor.shape.empty() ? 1 : std::max<uint64_t>(tensor.shape.back(), 1);
}

size_t checked_zstd(size_t result) {
  if (ZSTD_isError(result) != 0) fail(Code::kIo, "zstd failed: {}", ZSTD_getErrorName(result));
  return result;
}

unsigned width_for(const std::vector<uint32_t>& numbers, unsigned narrow_bytes) {
  uint32_t all = 0;
  for (const uint32_t number : numbers) all |= number;
  return all >> 8 * narrow_bytes == 0 ? narrow_bytes : 4;
}

// Empties `numbers`, and returns the end of what it wrote.
uint8_t* put_field(std::vector<uint32_t>& numbers, unsigned width, uint8_t* out) {
  codec::with_lane_type(width, [out, from = std::span(numbers)](auto zero) {
    for (size_t i = 0; i < from.size(); ++i) {
      store(out + i * sizeof(zero), static_cast<decltype(zero)>(from[i]));
    }
  });
  out += numbers.size() * width;
  numbers.clear();
  return out;
}

std::vector<uint32_t> take_field(const uint8_t*& in, size_t count, unsigned width) {
  std::vector<uint32_t> numbers(count);
  codec::with_lane_type(width, [&](auto zero) {
    for (size_t i = 0; i < count; ++i) numbers[i] = codec::load_lane<decltype(zero)>(in, i);
  });
  in += count * width;
  return numbers;
}

}  // namespace

void PaperWriter::start(const TensorInfo& tensor, uint64_t first) {
  lane_bytes_ = lane_format(tensor.dtype).bytes;
  columns_ = columns_of(tensor);
  row_start_ = first - first % columns_;
  last_ = first;
}

void PaperWriter::add(uint64_t first, const codec::ChangeList& changes) {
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

PaperFrame PaperWriter::finish() {
  if (count() == 0) return {};
  PaperFrame frame{count(), width_for(row_gaps_, 1), width_for(column_gaps_, 2)};
  fields_.resize(frame.count * (frame.row_bytes + frame.column_bytes + lane_bytes_));
  uint8_t* out = put_field(row_gaps_, frame.row_bytes, fields_.data());
  put_field(values_, lane_bytes_, put_field(column_gaps_, frame.column_bytes, out));
  if (!zstd_) zstd_.reset(ZSTD_createCCtx());
  if (!zstd_) throw std::bad_alloc();
  frame.packed.resize(ZSTD_compressBound(fields_.size()));
  frame.packed.resize(checked_zstd(ZSTD_compressCCtx(
      zstd_.get(), frame.packed.data(), frame.packed.size(), fields_.data(), fields_.size(), 1)));
  return frame;
}

void apply_paper_frame(const PaperFrame& frame, const MutableTensorView& tensor) {
  if (frame.count == 0) return;
  const unsigned lane_bytes = lane_format(tensor.info.dtype).bytes;
  Bytes fields(frame.count * (frame.row_bytes + frame.column_bytes + lane_bytes));
  checked_zstd(
      ZSTD_decompress(fields.data(), fields.size(), frame.packed.data(), frame.packed.size()));
  const uint8_t* in = fields.data();
  const std::vector<uint32_t> row_gaps = take_field(in, frame.count, frame.row_bytes);
  std::vector<uint32_t> lanes = take_field(in, frame.count, frame.column_bytes);
  const auto columns = static_cast<uint32_t>(columns_of(tensor.info));
  for (uint32_t i = 0, row = 0, column = 0; i < frame.count; ++i) {
    row += row_gaps[i];
    column = lanes[i] + (row_gaps[i] == 0 ? column : 0);
    lanes[i] = row * columns + column;
  }
  codec::scatter(lane_bytes, lanes, take_field(in, frame.count, lane_bytes), tensor.data.data());
}

}  // namespace pulse
