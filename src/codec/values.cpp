#include "base/fail.h"
#include "codec/crc64.h"
#include "codec/sparse.h"

// The values codecs: gaps and new values, which decode with no base.
namespace pulse::codec {
namespace {

// Three planes of gaps from the low byte up, then four of values from the top byte down.
constexpr size_t kGapPlanes = 3;
constexpr size_t kPlanes = kGapPlanes + 4;
constexpr size_t kMaxGroupChanges = kFullGroupChanges + kChunkBytes;

using PlaneSizes = std::array<size_t, kPlanes>;

size_t planes_used(Dtype dtype) { return kGapPlanes + lane_format(dtype).bytes; }
bool splits_elements(Dtype dtype) { return element_bytes(dtype) > lane_format(dtype).bytes; }

class ValuesEncoder final : public SparseEncoder {
 public:
  explicit ValuesEncoder(Compressor compressor) : compressor_(compressor) {}

  uint64_t scan(Dtype dtype, ByteView before, ByteView after, ChangeList& changes) override {
    return kernels().scan(lane_format(dtype), before, after, changes);
  }

  size_t propose(ChunkShape shape, const ChangeList& changes) override {
    const LaneFormat format = lane_format(shape.dtype);
    const size_t lanes = shape.bytes / format.bytes;
    // Past this share the gaps outweigh the lanes saved.
    if (splits_elements(shape.dtype) || changes.count * 8 > lanes * 7) return SIZE_MAX;
    with_lane_type(format.bytes, [&](auto zero) { pack<decltype(zero)>(format, changes); });
    if (changes.count * 8 < lanes) return 0;
    ByteWriter trial;
    for (size_t p = 0; p < planes_used(shape.dtype); ++p) {
      writer_.write(compressor_, {&planes_[p][sizes_[p]], changes.count}, trial);
    }
    return trial.size();
  }

  void accept(ChunkShape shape, const ChangeList& changes) override {
    for (size_t p = 0; p < planes_used(shape.dtype); ++p) sizes_[p] += changes.count;
    counts_.push_back(static_cast<uint32_t>(changes.count));
  }

  std::vector<uint32_t> finish(ByteWriter& out) override {
    for (size_t p = 0; p < kPlanes; ++p) {
      writer_.write(compressor_, {planes_[p].data(), std::exchange(sizes_[p], 0)}, out);
    }
    return std::exchange(counts_, {});
  }

 private:
  template <typename Lane>
  void pack(LaneFormat format, const ChangeList& changes) {
    const size_t count = changes.count;
    std::array<uint8_t*, kGapPlanes + sizeof(Lane)> out{};
    for (size_t p = 0; p < out.size(); ++p) {
      planes_[p].resize(std::max(planes_[p].size(), sizes_[p] + count));
      out[p] = &planes_[p][sizes_[p]];
    }
    // A plane at a time, in loops that the compiler turns into vector code.
    const uint32_t* lanes = changes.lanes.data();
    for (size_t p = 0; p < kGapPlanes; ++p) {
      uint8_t* plane = out[p];
      plane[0] = static_cast<uint8_t>(lanes[0] >> 8 * p);
      for (size_t i = 1; i < count; ++i) {
        plane[i] = static_cast<uint8_t>((lanes[i] - lanes[i - 1] - 1) >> 8 * p);
      }
    }
    const uint32_t* values = changes.values.data();
    const int rotation = plane_rotation(format);
    for (size_t p = 0; p < sizeof(Lane); ++p) {
      uint8_t* plane = out[kGapPlanes + p];
      for (size_t i = 0; i < count; ++i) {
        const uint32_t sign = values[i] >> (8 * sizeof(Lane) - 1) & rotation;
        plane[i] =
            static_cast<uint8_t>((values[i] << rotation | sign) >> 8 * (sizeof(Lane) - 1 - p));
      }
    }
  }

  Compressor compressor_;
  PlaneWriter writer_;
  std::array<Bytes, kPlanes> planes_;  // The group's `sizes_` bytes, then the chunk last proposed.
  PlaneSizes sizes_{};
  std::vector<uint32_t> counts_;
};

class ValuesDecoder final : public SparseDecoder {
 public:
  ValuesDecoder(Compressor compressor, ByteView section, std::span<const SparseChunk> chunks) {
    PlaneSizes sizes{};
    for (const SparseChunk& chunk : chunks) {
      const Dtype dtype = chunk.shape.dtype;
      if (splits_elements(dtype) || chunk.length > chunk.shape.bytes / lane_format(dtype).bytes) {
        fail(Code::kCorrupt, "a chunk of {} bytes of {} cannot list {} values", chunk.shape.bytes,
             dtype_name(dtype), chunk.length);
      }
      chunks_.push_back({chunk, sizes});
      for (size_t p = 0; p < planes_used(dtype); ++p) sizes[p] += chunk.length;
    }
    if (sizes[0] > kMaxGroupChanges) {
      fail(Code::kCorrupt, "a group lists {} values, over the limit of {}", sizes[0],
           kMaxGroupChanges);
    }
    ByteReader in(section, "a group of values");
    PlaneReader reader;
    for (size_t p = 0; p < kPlanes; ++p) {
      planes_[p] = reader.read(compressor, in, sizes[p], space_[p]);
    }
    in.expect_end();
  }

  Changes decode(size_t index, ByteView before, Pass pass,
                 Workspace::Buffers& buffers) const override {
    const Chunk& chunk = chunks_[index];
    const LaneFormat format = lane_format(chunk.listed.shape.dtype);
    const size_t count = chunk.listed.length;
    ChangeList& list = buffers.changes;
    Changes changes{{list.lanes.data(), count}, {list.values.data(), count}};
    with_lane_type(format.bytes, [&](auto zero) {
      using Lane = decltype(zero);
      unpack<Lane>(chunk, plane_rotation(format), list);
      if (before.empty() || pass != Pass::kFirst) return;
      changes.crcs.before = crc64(before);
      for (size_t i = 0; i < count; ++i) {
        list.flips[i] = list.values[i] ^ load_lane<Lane>(before.data(), list.lanes[i]);
      }
      changes.crcs.after =
          changes.crcs.before ^
          kernels().crc_of_flips(format.bytes, before.size(), changes.lanes, list.flips.data());
    });
    return changes;
  }

 private:
  struct Chunk {
    SparseChunk listed;
    PlaneSizes offsets;
  };

  template <typename Lane>
  void unpack(const Chunk& chunk, int rotation, ChangeList& out) const {
    std::array<const uint8_t*, kGapPlanes + sizeof(Lane)> in{};
    for (size_t p = 0; p < in.size(); ++p) in[p] = planes_[p] + chunk.offsets[p];
    uint64_t next = 0;
    for (size_t i = 0, count = chunk.listed.length; i < count; ++i) {
      next += uint64_t{in[0][i]} | uint64_t{in[1][i]} << 8 | uint64_t{in[2][i]} << 16;
      uint32_t value = 0;
      for (size_t p = kGapPlanes; p < in.size(); ++p) value = value << 8 | in[p][i];
      out.lanes[i] = static_cast<uint32_t>(next++);
      out.values[i] = std::rotr(static_cast<Lane>(value), rotation);
    }
    if (next > chunk.listed.shape.bytes / sizeof(Lane)) {
      fail(Code::kCorrupt, "a chunk's gaps run past its end");
    }
  }

  std::vector<Chunk> chunks_;
  std::array<Bytes, kPlanes> space_;
  std::array<const uint8_t*, kPlanes> planes_{};
};

}  // namespace

std::unique_ptr<SparseEncoder> make_values_encoder(Compressor compressor) {
  return std::make_unique<ValuesEncoder>(compressor);
}

std::unique_ptr<SparseDecoder> make_values_decoder(Compressor compressor, ByteView section,
                                                   std::span<const SparseChunk> chunks) {
  return std::make_unique<ValuesDecoder>(compressor, section, chunks);
}

}  // namespace pulse::codec
