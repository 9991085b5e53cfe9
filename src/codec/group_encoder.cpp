#include "base/fail.h"
#include "codec/crc64.h"
#include "codec/sparse.h"

namespace pulse::codec {
namespace {

// A change takes under 9 bytes, so with kFullGroupChanges this keeps a payload under 12 MiB.
constexpr size_t kFullDenseBytes = 4 * kMiB;

std::unique_ptr<SparseEncoder> make_sparse_encoder(Id id) {
  switch (id) {
    case Id::kDense:
      return nullptr;
    case Id::kContext:
      return make_context_encoder();
    case Id::kValuesZstd:
      return make_values_encoder(Compressor::kZstd);
    case Id::kValuesLz4:
      return make_values_encoder(Compressor::kLz4);
  }
  fail(Code::kInvalidArgument, "there is no codec {}", static_cast<unsigned>(id));
}

uint32_t changed_elements(Dtype dtype, const ChangeList& changes) {
  size_t count = changes.count;
  if (element_bytes(dtype) > lane_format(dtype).bytes) {
    for (size_t i = 1; i < changes.count; ++i) {
      if (changes.lanes[i] / 2 == changes.lanes[i - 1] / 2) --count;
    }
  }
  return static_cast<uint32_t>(count);
}

class Encoder final : public GroupEncoder {
 public:
  explicit Encoder(Id id) : sparse_(make_sparse_encoder(id)) {}

  ChunkScan add(Dtype dtype, ByteView before, ByteView after, uint8_t* advance) override {
    check_chunk(dtype, before, after);
    ++chunk_count_;
    if (!before.empty()) return add_changes(dtype, before, after, advance);
    const uint64_t crc = crc64(after);  // First, since it is the fastest to pull bytes from memory.
    add_dense(dtype, after, SIZE_MAX);
    if (advance != nullptr) std::memmove(advance, after.data(), after.size());
    return {{0, crc}, static_cast<uint32_t>(after.size() / element_bytes(dtype))};
  }

  [[nodiscard]] bool full() const override {
    return chunk_count_ >= kMaxGroupChunks || sparse_changes_ >= kFullGroupChanges ||
           dense_.size() >= kFullDenseBytes;
  }

  Bytes finish() override {
    ByteWriter section;
    const auto lengths = sparse_changes_ == 0 ? std::vector<uint32_t>() : sparse_->finish(section);
    ByteWriter directory;
    auto next_length = lengths.begin();
    for (const Entry& entry : entries_) {
      const uint64_t length = entry.mode == ChunkMode::kSparse ? *next_length++ : entry.length;
      directory.varint(length << 2 | static_cast<uint8_t>(entry.mode));
    }
    Bytes payload = directory.take();
    payload.reserve(payload.size() + dense_.size() + section.size());
    payload.insert(payload.end(), dense_.begin(), dense_.end());
    payload.insert(payload.end(), section.view().begin(), section.view().end());
    entries_.clear();
    dense_.clear();
    chunk_count_ = sparse_changes_ = 0;
    return payload;
  }

 private:
  struct Entry {
    ChunkMode mode;
    size_t length;
  };

  void check_chunk(Dtype dtype, ByteView before, ByteView after) const {
    if (full()) fail(Code::kInvalidArgument, "a chunk was added to a full group");
    if (after.empty() || after.size() > kChunkBytes || after.size() % element_bytes(dtype) != 0) {
      fail(Code::kInvalidArgument, "{} bytes are not a chunk of {}", after.size(),
           dtype_name(dtype));
    }
    if (!before.empty() && (!sparse_ || before.size() != after.size())) {
      fail(Code::kInvalidArgument, "this codec cannot take a base of {} bytes for a chunk of {}",
           before.size(), after.size());
    }
  }

  ChunkScan add_changes(Dtype dtype, ByteView before, ByteView after, uint8_t* advance) {
    const unsigned lane_bytes = lane_format(dtype).bytes;
    const ChunkShape shape{dtype, static_cast<uint32_t>(after.size())};
    ChangeList& changes = scratch_->changes;
    const uint64_t crc = sparse_->scan(dtype, before, after, changes);
    if (changes.count == 0) {
      if (entries_.empty() || entries_.back().mode != ChunkMode::kUnchanged) {
        entries_.push_back({ChunkMode::kUnchanged, 0});
      }
      ++entries_.back().length;
      return {{crc, crc}, 0};
    }
    const size_t limit = sparse_->propose(shape, changes);
    if (limit == 0 || !add_dense(dtype, after, limit)) {
      sparse_->accept(shape, changes);
      sparse_changes_ += changes.count;
      entries_.push_back({ChunkMode::kSparse, 0});
    }
    const std::span<const uint32_t> lanes(changes.lanes.data(), changes.count);
    if (advance != nullptr)
      scatter(lane_bytes, lanes, {changes.values.data(), changes.count}, advance);
    const uint64_t flips =
        kernels().crc_of_flips(lane_bytes, after.size(), lanes, changes.flips.data());
    return {{crc ^ flips, crc}, changed_elements(dtype, changes)};
  }

  // Adds the chunk only if it takes fewer bytes than `limit`.
  bool add_dense(Dtype dtype, ByteView chunk, size_t limit) {
    const LaneFormat format = lane_format(dtype);
    const size_t lanes = chunk.size() / format.bytes;
    kernels().split_planes(format, chunk, scratch_->planes.data());
    ByteWriter body;
    for (size_t plane = format.bytes; plane-- > 0;) {
      plane_writer_.write(Compressor::kZstd, {&scratch_->planes[plane * lanes], lanes}, body);
    }
    if (body.size() >= limit) return false;
    dense_.insert(dense_.end(), body.view().begin(), body.view().end());
    entries_.push_back({ChunkMode::kDense, body.size()});
    return true;
  }

  struct Scratch {
    ChangeList changes;
    std::array<uint8_t, kChunkBytes> planes;
  };

  std::unique_ptr<SparseEncoder> sparse_;
  // Not zeroed, so that the pages which sparse chunks never reach are never touched.
  std::unique_ptr<Scratch> scratch_ = std::make_unique_for_overwrite<Scratch>();
  PlaneWriter plane_writer_;
  std::vector<Entry> entries_;
  Bytes dense_;
  size_t chunk_count_ = 0;
  size_t sparse_changes_ = 0;
};

}  // namespace

std::unique_ptr<GroupEncoder> GroupEncoder::make(Id id) { return std::make_unique<Encoder>(id); }

}  // namespace pulse::codec
