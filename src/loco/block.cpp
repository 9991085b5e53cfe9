#include "loco/block.h"

#include <numeric>

#include "base/fail.h"

namespace pulse::loco {
namespace {

constexpr std::string_view kBlockSubject = "a block";
constexpr uint32_t kOctaves = 1 << kOctaveBits;
using OctaveCounts = std::array<uint32_t, kOctaves>;

// The start of the run of octaves that leaves the fewest values to the escape.
uint32_t choose_lowest_octave(const std::array<OctaveCounts, kClasses>& counts) {
  OctaveCounts all{};
  for (const OctaveCounts& of_class : counts) {
    std::transform(all.begin(), all.end(), of_class.begin(), all.begin(), std::plus());
  }
  uint32_t best = 0;
  uint32_t most = 0;
  for (uint32_t lowest = 0; lowest + kEscape <= kOctaves; ++lowest) {
    const uint32_t covered =
        std::accumulate(all.begin() + lowest, all.begin() + lowest + kEscape, 0U);
    if (covered < most) continue;
    most = covered;
    best = lowest;
  }
  return best;
}

// A sample serves: an error of 1% in a chance costs under 0.01% in size.
std::array<uint32_t, kClasses> estimate_unsent(const Selection& selection) {
  constexpr uint32_t kStride = 13;
  std::array<uint32_t, size_t{2} * kClasses> counts{};
  for (size_t i = 0; i < selection.weights; i += kStride) counts[selection.marks[i]] += kStride;
  std::array<uint32_t, kClasses> unsent;
  for (size_t c = 0; c < kClasses; ++c) unsent[c] = counts[c] + kStride / 2;
  return unsent;
}

ByteView bytes_between(const void* begin, const void* end) {
  return {static_cast<const uint8_t*>(begin), static_cast<const uint8_t*>(end)};
}

}  // namespace

struct BlockWriter::Buffers {
  static constexpr size_t kMostValueBytes = 6;

  Selection selection;
  std::array<uint16_t, kBlockWeights + kCoders> words;
  std::array<uint8_t, kBlockWeights * kMostValueBytes> values;
};

BlockWriter::BlockWriter(const LocoOptions& options)
    : options_(options), buffers_(std::make_unique_for_overwrite<Buffers>()) {}

BlockWriter::~BlockWriter() = default;

void BlockWriter::start() {
  simd_ = &kernels();
  buffers_->selection.weights = 0;
  buffers_->selection.entries = 0;
  dense_entries_ = 0;
  out_ = {};
}

void BlockWriter::add(const Tile& tile, const float* theta, const float* sent, uint32_t floor) {
  if (options_.dense) {
    out_.raw(bytes_between(sent, sent + tile.padded()));
    dense_entries_ += tile.weights;
    return;
  }
  if (options_.floor != 0) out_.fixed(static_cast<uint16_t>(floor >> 16));
  simd_->select(theta, sent, tile.padded(), floor, buffers_->selection);
}

LocoMessage BlockWriter::finish() {
  if (options_.dense) return {out_.take(), dense_entries_};
  if (buffers_->selection.entries == 0) return {};
  write_sparse();
  return {out_.take(), buffers_->selection.entries};
}

void BlockWriter::write_sparse() {
  const Selection& selection = buffers_->selection;
  std::array<OctaveCounts, kClasses> counts{};
  for (size_t entry = 0; entry < selection.entries; ++entry) {
    ++counts[selection.classes[entry]][(selection.values[entry] & kMagnitudeMask) >> kMantissaBits];
  }
  const ValueCode code{options_.value_bits, choose_lowest_octave(counts)};
  const std::array<uint32_t, kClasses> unsent = estimate_unsent(selection);

  codec::BitWriter tables;
  tables.write(code.lowest_octave, kOctaveBits);
  Chances chances;
  std::array<std::optional<tans::Encoder>, kClasses> encoders;
  std::array<const tans::Encoder*, kClasses> by_class{};
  for (size_t c = 0; c < kClasses; ++c) {
    tans::Histogram symbols{};
    uint64_t sent = 0;
    for (uint32_t octave = 0; octave < kOctaves; ++octave) {
      symbols[std::min(octave - code.lowest_octave, kEscape)] += counts[c][octave];
      sent += counts[c][octave];
    }
    const auto chance = static_cast<uint32_t>(
        sent == 0 ? 0 : std::max<uint64_t>(sent * kCertain / (sent + unsent[c]), 1));
    chances.set(c, chance);
    tables.write(chance, kChanceBits);
    if (chance == 0) continue;
    const tans::Weights weights = tans::weigh(symbols);
    tans::write_weights(weights, tables);
    by_class[c] = &encoders[c].emplace(weights, escape_bits);
  }
  out_.sized(tables.view());

  CoderStates coders;
  uint16_t* words = buffers_->words.data();
  const size_t word_count = simd_->write_positions(selection, chances, coders, words);
  std::reverse(words, words + word_count);
  out_.varint(word_count);
  out_.raw(bytes_between(words, words + word_count));
  out_.fixed(coders);

  uint8_t* end = buffers_->values.data() + buffers_->values.size();
  codec::BackwardBitWriter values(end);
  simd_->write_values(selection, code, by_class.data(), values);
  out_.raw(bytes_between(values.finish(), end));
}

void BlockReader::start(const Block& block, ByteView bytes) {
  simd_ = &kernels();
  cursor_.largest = 0;
  is_empty_ = bytes.empty();
  if (options_.dense) {
    per_tile_ = ByteReader(bytes, kBlockSubject);
    return;
  }
  if (is_empty_) return;

  ByteReader in(bytes, kBlockSubject);
  per_tile_ = ByteReader(in.raw(options_.floor == 0 ? 0 : 2 * block.size()), kBlockSubject);
  read_tables(in.sized());
  cursor_.word_count = in.count(sizeof(uint16_t));
  cursor_.words = in.raw(cursor_.word_count * sizeof(uint16_t)).data();
  cursor_.words_read = 0;
  cursor_.coders = in.fixed<CoderStates>();
  const ByteView values = in.raw(in.remaining());
  if (*std::min_element(cursor_.coders.begin(), cursor_.coders.end()) < kCoderFloor ||
      values.empty() || values[0] == 0) {
    fail(Code::kCorrupt, "a block's coders have a bad start");
  }
  value_bytes_ = values.size();
  cursor_.bits = codec::BitReader(values);
  cursor_.bits.skip(static_cast<unsigned>(std::countr_zero(values[0])) + 1);
  for (uint32_t& state : cursor_.states) state = cursor_.bits.read(tans::kStateBits);
}

void BlockReader::read_tables(ByteView bytes) {
  codec::BitReader in(bytes);
  cursor_.code = {options_.value_bits, in.read(kOctaveBits)};
  tables_.resize(kClasses);
  cursor_.tables = tables_.data();
  for (size_t c = 0; c < kClasses; ++c) {
    const uint32_t chance = in.read(kChanceBits);
    cursor_.chances.set(c, chance);
    if (chance == 0) continue;  // No weight of the class can then decode as sent.
    tables_[c] = tans::make_decoder(tans::read_weights(in, tans::kMaxSymbols), escape_bits);
  }
  if ((in.position() + 7) / 8 != bytes.size()) {
    fail(Code::kCorrupt, "a block's code tables do not fill their {} bytes", bytes.size());
  }
}

void BlockReader::read(const Tile& tile, const float* theta, float* total) {
  if (options_.dense) {
    const ByteView values = per_tile_.raw(tile.padded() * sizeof(float));
    if (total != nullptr) {
      simd_->add(values.data(), tile.padded(), total);
    } else {
      cursor_.largest =
          std::max<uint64_t>(cursor_.largest, simd_->largest(values.data(), tile.padded()));
    }
  } else if (!is_empty_) {
    const uint32_t floor = options_.floor == 0 ? 0 : uint32_t{per_tile_.fixed<uint16_t>()} << 16;
    simd_->read_tile(cursor_, theta, tile.padded(), floor, total);
  }
}

void BlockReader::finish() const {
  if (options_.dense) {
    per_tile_.expect_end();
  } else if (!is_empty_) {
    const bool positions_end =
        cursor_.words_read == cursor_.word_count &&
        std::count(cursor_.coders.begin(), cursor_.coders.end(), kCoderFloor) == kCoders;
    const bool values_end = cursor_.bits.position() == 8 * value_bytes_ && cursor_.states[0] == 0 &&
                            cursor_.states[1] == 0;
    if (!positions_end || !values_end) {
      fail(Code::kCorrupt, "a block's positions and values do not fit its weights");
    }
  }
  if (cursor_.largest >= kValueLimit) {
    fail(Code::kCorrupt, "a block holds a NaN, an infinity or a value of 2^52 or more");
  }
}

}  // namespace pulse::loco
