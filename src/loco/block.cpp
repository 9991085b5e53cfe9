#include "loco/block.h"

#include "base/fail.h"
#include "loco/block_code.h"

namespace pulse::loco {
namespace {

constexpr std::string_view kBlockSubject = "a block";

ByteView bytes_between(const void* begin, const void* end) {
  return {static_cast<const uint8_t*>(begin), static_cast<const uint8_t*>(end)};
}

}  // namespace

Bytes write_sparse_block(const SparseBlock& fields) {
  ByteWriter out;
  out.raw(fields.thresholds);
  out.raw(write_code(fields.code));
  out.raw(fields.words);
  out.fixed(fields.coders);
  return out.take();
}

SparseBlock read_sparse_block(ByteView bytes, const Coding& coding, size_t tiles) {
  ByteReader in(bytes, kBlockSubject);
  SparseBlock fields{in.raw(coding.floor == 0 ? 0 : 2 * tiles),
                     read_code(in.raw(kCodeBytes), coding.value_bits)};
  const size_t word_bytes = in.remaining() - std::min(in.remaining(), sizeof(CoderStates));
  fields.words = in.raw(word_bytes - word_bytes % sizeof(uint16_t));
  fields.coders = in.fixed<CoderStates>();
  in.expect_end();
  if (*std::min_element(fields.coders.begin(), fields.coders.end()) < kMinCoderState) {
    fail(Code::kCorrupt, "a block's coders have a bad start");
  }
  return fields;
}

void check_block_end(const BlockEnd& end) {
  if (!end.fits) fail(Code::kCorrupt, "a block's positions and values do not fit its weights");
  if (end.largest >= kValueLimit) {
    fail(Code::kCorrupt, "a block holds a NaN, an infinity or a value of 2^52 or more");
  }
}

struct BlockWriter::Buffers {
  std::array<float, kTileWeights> sent;
  std::array<float, kTileWeights> kept;
  Selection selection;
  std::array<uint16_t, (kBlockWeights + kCoders) * WriteCursor::kMostWordsAWeight> words;
};

BlockWriter::BlockWriter() : buffers_(std::make_unique_for_overwrite<Buffers>()) {}

BlockWriter::~BlockWriter() = default;

void BlockWriter::start(const Coding& coding) {
  coding_ = coding;
  simd_ = &kernels();
  buffers_->selection.end = {};
  tile_starts_.clear();
  dense_entries_ = 0;
  per_tile_ = {};
}

uint32_t BlockWriter::add(const Tile& tile, const Gate& gate, const TileInput& input) {
  if (coding_.dense) {
    float* sent = buffers_->sent.data();
    std::fill_n(sent, input.count, 0.0F);
    const uint32_t largest = simd_->add_own(gate, input, buffers_->kept.data(), sent);
    per_tile_.raw(bytes_between(sent, sent + input.count));
    dense_entries_ += tile.weights;
    return largest;
  }
  if (coding_.floor != 0) per_tile_.fixed(static_cast<uint16_t>(gate.threshold >> 16));
  tile_starts_.push_back(buffers_->selection.end);
  return simd_->select(gate, input, buffers_->selection);
}

LocoMessage BlockWriter::finish() {
  if (coding_.dense) return {per_tile_.take(), dense_entries_};
  if (buffers_->selection.end.entries == 0) return {};
  return {write_sparse(), buffers_->selection.end.entries};
}

Bytes BlockWriter::write_sparse() {
  const Selection& selection = buffers_->selection;
  const BlockCode code = choose_code(selection, coding_.value_bits);

  uint16_t* words = buffers_->words.data();
  WriteCursor cursor{.words = words};
  cursor.coders.fill(kMinCoderState);
  Selection::Place end = selection.end;
  for (size_t tile = tile_starts_.size(); tile-- != 0; end = tile_starts_[tile]) {
    simd_->write_tile(code, selection, tile_starts_[tile], end, cursor);
  }
  std::reverse(words, cursor.words);
  return write_sparse_block(
      {per_tile_.view(), code, bytes_between(words, cursor.words), cursor.coders});
}

void BlockReader::start(const Coding& coding, const Block& block, ByteView bytes) {
  coding_ = coding;
  simd_ = &kernels();
  largest_ = 0;
  is_empty_ = bytes.empty();
  if (coding_.dense) {
    per_tile_ = ByteReader(bytes, kBlockSubject);
    return;
  }
  if (is_empty_) return;

  const SparseBlock fields = read_sparse_block(bytes, coding, block.size());
  per_tile_ = ByteReader(fields.thresholds, kBlockSubject);
  code_ = fields.code;
  cursor_ = {fields.coders, fields.words.data(), fields.words.size() / sizeof(uint16_t), 0};
}

void BlockReader::read(const Tile& tile, const float* theta, float* total) {
  if (coding_.dense) {
    const ByteView values = per_tile_.raw(tile.padded() * sizeof(float));
    if (total != nullptr) {
      simd_->add(values.data(), tile.padded(), total);
    } else {
      largest_ = std::max<uint64_t>(largest_, simd_->largest(values.data(), tile.padded()));
    }
  } else if (!is_empty_) {
    const uint32_t threshold = next_threshold();
    largest_ = std::max(largest_,
                        simd_->read_tile(code_, cursor_, theta, tile.padded(), threshold, total));
  }
}

uint32_t BlockReader::next_threshold() {
  if (coding_.floor == 0) return 0;
  return is_empty_ ? kUnreachable : uint32_t{per_tile_.fixed<uint16_t>()} << 16;
}

void BlockReader::finish() const {
  if (coding_.dense) per_tile_.expect_end();
  const auto at_start = std::count(cursor_.coders.begin(), cursor_.coders.end(), kMinCoderState);
  check_block_end({coding_.dense || is_empty_ ||
                       (cursor_.words_read == cursor_.word_count && at_start == kCoders),
                   largest_});
}

}  // namespace pulse::loco
