#include "base/fail.h"
#include "codec/context_symbols.h"
#include "codec/sparse.h"
#include "codec/tans.h"

namespace pulse::codec {
namespace {

// What the chunks of one dtype share.
struct DecodingModel {
  uint32_t lowest_window = 0;
  uint32_t window_range = 0;
  std::vector<std::unique_ptr<ListDecoder>>
      tables;  // From the lowest window; null if nothing changed.
};

DecodingModel read_model(LaneFormat format, BitReader& in) {
  const uint32_t lowest = in.read(format.exponent_bits);
  const uint32_t highest = in.read(format.exponent_bits);
  if (lowest > highest || highest + class_count(format) > exponent_count(format)) {
    fail(Code::kCorrupt, "a group's exponent windows run from {} to {}", lowest, highest);
  }
  DecodingModel model{lowest, highest - lowest};
  model.tables.resize(model.window_range + class_count(format));
  for (std::unique_ptr<ListDecoder>& tables : model.tables) {
    if (in.read(1) == 0) continue;
    tables = std::make_unique<ListDecoder>();
    tables->gaps = tans::make_decoder(tans::read_weights(in, kGapSymbols), gap_raw_bits);
    tables->distances =
        tans::make_decoder(tans::read_weights(in, size_t{8} * format.bytes), distance_raw_bits);
  }
  return model;
}

[[noreturn]] void fail_to_fit() {
  fail(Code::kCorrupt,
       "a chunk's changes do not fit the old weights: the base is wrong, or the patch is damaged");
}

// Turns the steps in buffers.values into new values.
template <typename Lane>
void take_steps(bool sign_magnitude, ByteView before, size_t count, Workspace::Buffers& buffers) {
  for (size_t i = 0; i < count; ++i) {
    const Lane old_value = load_lane<Lane>(before.data(), buffers.lanes[i]);
    const auto moved = static_cast<Lane>(reorder(old_value, sign_magnitude) + buffers.values[i]);
    const Lane new_value = reorder(moved, sign_magnitude);
    buffers.values[i] = new_value;
    buffers.flips[i] = old_value ^ new_value;
  }
}

class ContextDecoder final : public SparseDecoder {
 public:
  ContextDecoder(ByteView section, std::span<const SparseChunk> chunks) {
    BitReader tables(section);
    for (const SparseChunk& chunk : chunks) {
      DecodingModel& model = models_.at(static_cast<size_t>(chunk.shape.dtype));
      if (model.tables.empty()) model = read_model(lane_format(chunk.shape.dtype), tables);
    }
    ByteReader in(section, "a context group");
    in.raw((tables.position() + 7) / 8);
    for (const SparseChunk& chunk : chunks)
      chunks_.push_back({chunk.shape.dtype, in.raw(chunk.length)});
    in.expect_end();
  }

  Changes decode(size_t index, ByteView before, Workspace::Buffers& buffers) const override {
    const Chunk& chunk = chunks_[index];
    const LaneFormat format = lane_format(chunk.dtype);
    const DecodingModel& model = models_[static_cast<size_t>(chunk.dtype)];
    const Kernels& simd = kernels();

    BitReader in(chunk.stream);
    in.skip(static_cast<unsigned>(std::countr_zero(chunk.stream[0])) + 1);
    const uint32_t offset = in.read(bit_length(model.window_range));
    if (chunk.stream[0] == 0 || offset > model.window_range) {
      fail(Code::kCorrupt, "a sparse chunk has a bad start");
    }
    const uint32_t gap_state = in.read(tans::kStateBits);
    const uint32_t distance_state = in.read(tans::kStateBits);
    StreamReader stream{in, {gap_state, distance_state}};

    const uint64_t crc =
        simd.index_classes(format, model.lowest_window + offset, before, buffers.index);
    size_t count = 0;
    for (uint32_t c = 0; c < class_count(format); ++c) {
      const ListDecoder* tables = model.tables[offset + c].get();
      if (tables == nullptr) continue;
      uint32_t* ranks = &buffers.lanes[count];
      const size_t listed =
          simd.read_list(*tables, buffers.index.members[c], stream, ranks, &buffers.values[count]);
      if (listed > buffers.index.members[c]) fail_to_fit();
      simd.locate(buffers.index, c, {ranks, listed});
      count += listed;
    }
    if (stream.bits.position() != 8 * chunk.stream.size() || stream.states.gaps != 0 ||
        stream.states.distances != 0) {
      fail_to_fit();
    }

    with_lane_type(format.bytes, [&](auto zero) {
      take_steps<decltype(zero)>(format.sign_magnitude, before, count, buffers);
    });
    const std::span<const uint32_t> lanes(buffers.lanes.data(), count);
    const uint64_t flips =
        simd.crc_of_flips(format.bytes, before.size(), lanes, buffers.flips.data());
    return {lanes, {buffers.values.data(), count}, {crc, crc ^ flips}};
  }

 private:
  struct Chunk {
    Dtype dtype;
    ByteView stream;
  };

  std::array<DecodingModel, kDtypeCount> models_;
  std::vector<Chunk> chunks_;
};

}  // namespace

std::unique_ptr<SparseDecoder> make_context_decoder(ByteView section,
                                                    std::span<const SparseChunk> chunks) {
  return std::make_unique<ContextDecoder>(section, chunks);
}

}  // namespace pulse::codec
