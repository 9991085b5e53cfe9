#include "base/fail.h"
#include "codec/context_symbols.h"
#include "codec/crc64.h"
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
    tables->gaps = tans::make_decoder(tans::read_weights(in, kGapSymbols));
    if (in.read(1) == 0) continue;
    tables->distances = tans::make_decoder(tans::read_weights(in, distance_symbols(format)));
  }
  return model;
}

[[noreturn]] void fail_to_fit() {
  fail(Code::kCorrupt,
       "a chunk's changes do not fit the old weights: the base is wrong, or the patch is damaged");
}

// The directions of `count` changes: what `stream` has left of `bytes`, and then its states.
BitReader directions(ByteView bytes, const StreamReader& stream, size_t count,
                     Workspace::Buffers& buffers) {
  const size_t position = stream.bits.position();
  const size_t carried_count = std::min<size_t>(count, kCarriedBits);
  const size_t carried = stream.states.next + stream.states.other * tans::kStates;
  if (position + count - carried_count != 8 * bytes.size() || carried >> carried_count != 0) {
    fail_to_fit();
  }
  const ByteView rest = bytes.subspan(position / 8);
  store<uint64_t>(std::copy(rest.begin(), rest.end(), buffers.directions.data()), carried);
  BitReader downs({buffers.directions.data(), rest.size() + sizeof(uint64_t)});
  downs.skip(position % 8);
  return downs;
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

  Changes decode(size_t index, ByteView before, Pass pass,
                 Workspace::Buffers& buffers) const override {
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
    const uint32_t first_state = in.read(tans::kStateBits);
    const uint32_t second_state = in.read(tans::kStateBits);
    StreamReader stream{in, {first_state, second_state}};

    const bool by_class = format.exponent_bits != 0;
    uint64_t crc = 0;
    if (by_class) {
      crc = simd.index_classes(format, model.lowest_window + offset, before, pass, buffers.index);
    } else {
      if (pass == Pass::kFirst) crc = crc64_from_memory(before);
      buffers.index.members = {static_cast<uint32_t>(before.size() / format.bytes)};
    }
    ChangeList& changes = buffers.changes;
    changes.count = 0;
    for (uint32_t c = 0; c < class_count(format); ++c) {
      const ListDecoder* tables = model.tables[offset + c].get();
      const uint32_t members = buffers.index.members[c];
      if (tables == nullptr || members == 0) continue;
      const size_t first = changes.count;
      if (!simd.read_list(*tables, members, stream, changes)) fail_to_fit();
      if (by_class) simd.locate(buffers.index, c, {&changes.lanes[first], changes.count - first});
    }
    const BitReader downs = directions(chunk.stream, stream, changes.count, buffers);
    if (!simd.take_steps(format, before, downs, changes)) fail_to_fit();

    Changes result{{changes.lanes.data(), changes.count}, {changes.values.data(), changes.count}};
    if (pass == Pass::kFirst) {
      result.crcs = {crc, crc ^ simd.crc_of_flips(format.bytes, before.size(), result.lanes,
                                                  changes.flips.data())};
    }
    return result;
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
