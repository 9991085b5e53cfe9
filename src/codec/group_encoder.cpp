#include "base/fail.h"
#include "codec/crc64.h"
#include "codec/group_frame.h"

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

class Encoder final : public GroupEncoder {
 public:
  explicit Encoder(Id id) : frame_(id) {}

  ChunkScan add(Dtype dtype, ByteView before, ByteView after, uint8_t* advance) override {
    check_chunk(dtype, before, after);
    if (!before.empty()) return add_changes(dtype, before, after, advance);
    const uint64_t crc = crc64(after);  // First, since it is the fastest to pull bytes from memory.
    const ByteView body = dense_writer_.pack(dtype, after);
    frame_.add_dense(body.size());
    keep_dense(body);
    if (advance != nullptr) std::memmove(advance, after.data(), after.size());
    return {{0, crc}, static_cast<uint32_t>(after.size() / element_bytes(dtype))};
  }

  [[nodiscard]] bool full() const override { return frame_.full(); }

  Bytes finish() override {
    GroupFrame::Parts parts = frame_.finish();
    Bytes payload = std::move(parts.directory);
    payload.reserve(payload.size() + dense_.size() + parts.sparse.size());
    payload.insert(payload.end(), dense_.begin(), dense_.end());
    payload.insert(payload.end(), parts.sparse.begin(), parts.sparse.end());
    dense_.clear();
    return payload;
  }

 private:
  void check_chunk(Dtype dtype, ByteView before, ByteView after) const {
    if (full()) fail(Code::kInvalidArgument, "a chunk was added to a full group");
    if (after.empty() || after.size() > kChunkBytes || after.size() % element_bytes(dtype) != 0) {
      fail(Code::kInvalidArgument, "{} bytes are not a chunk of {}", after.size(),
           dtype_name(dtype));
    }
    if (!before.empty() && (!frame_.takes_base() || before.size() != after.size())) {
      fail(Code::kInvalidArgument, "this codec cannot take a base of {} bytes for a chunk of {}",
           before.size(), after.size());
    }
  }

  ChunkScan add_changes(Dtype dtype, ByteView before, ByteView after, uint8_t* advance) {
    const unsigned lane_bytes = lane_format(dtype).bytes;
    ChangeList& changes = *changes_;
    const uint64_t crc = frame_.scan(dtype, before, after, changes);
    ByteView body;
    const auto write_dense = [&] {
      body = dense_writer_.pack(dtype, after);
      return body.size();
    };
    if (frame_.add_changes({dtype, static_cast<uint32_t>(after.size())}, changes, write_dense)) {
      keep_dense(body);
    }
    if (changes.count == 0) return {{crc, crc}, 0};
    const std::span<const uint32_t> lanes(changes.lanes.data(), changes.count);
    if (advance != nullptr)
      scatter(lane_bytes, lanes, {changes.values.data(), changes.count}, advance);
    const uint64_t flips =
        kernels().crc_of_flips(lane_bytes, after.size(), lanes, changes.flips.data());
    return {{crc ^ flips, crc}, changed_elements(dtype, changes)};
  }

  void keep_dense(ByteView body) { dense_.insert(dense_.end(), body.begin(), body.end()); }

  GroupFrame frame_;
  // Not zeroed, so that the pages which sparse chunks never reach are never touched.
  std::unique_ptr<ChangeList> changes_ = std::make_unique_for_overwrite<ChangeList>();
  DenseWriter dense_writer_;
  Bytes dense_;
};

}  // namespace

std::unique_ptr<GroupEncoder> GroupEncoder::make(Id id) { return std::make_unique<Encoder>(id); }

GroupFrame::GroupFrame(Id id) : sparse_(make_sparse_encoder(id)) {}

bool GroupFrame::add_changes(ChunkShape shape, const ChangeList& changes,
                             const std::function<size_t()>& dense_bytes) {
  if (changes.count == 0) {
    if (entries_.empty() || entries_.back().mode != ChunkMode::kUnchanged) {
      entries_.push_back({ChunkMode::kUnchanged, 0});
    }
    ++entries_.back().length;
    ++chunk_count_;
    return false;
  }
  if (const size_t limit = sparse_->propose(shape, changes); limit != 0) {
    if (const size_t bytes = dense_bytes(); bytes < limit) {
      add_dense(bytes);
      return true;
    }
  }
  sparse_->accept(shape, changes);
  entries_.push_back({ChunkMode::kSparse, 0});
  sparse_changes_ += changes.count;
  ++chunk_count_;
  return false;
}

void GroupFrame::add_dense(size_t bytes) {
  entries_.push_back({ChunkMode::kDense, bytes});
  dense_bytes_ += bytes;
  ++chunk_count_;
}

bool GroupFrame::full() const {
  return chunk_count_ >= kMaxGroupChunks || sparse_changes_ >= kFullGroupChanges ||
         dense_bytes_ >= kFullDenseBytes;
}

GroupFrame::Parts GroupFrame::finish() {
  ByteWriter section;
  const auto lengths = sparse_changes_ == 0 ? std::vector<uint32_t>() : sparse_->finish(section);
  ByteWriter directory;
  auto next_length = lengths.begin();
  for (const Entry& entry : entries_) {
    const uint64_t length = entry.mode == ChunkMode::kSparse ? *next_length++ : entry.length;
    directory.varint(length << 2 | static_cast<uint8_t>(entry.mode));
  }
  entries_.clear();
  chunk_count_ = sparse_changes_ = 0;
  return {directory.take(), std::exchange(dense_bytes_, 0), section.take()};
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

}  // namespace pulse::codec
