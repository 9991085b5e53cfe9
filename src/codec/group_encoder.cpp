#include "base/fail.h"
#include "codec/crc64.h"
#include "codec/group_frame.h"
#include "codec/host_comparison.h"
#include "codec/non_finite.h"
#include "codec/rewrite.h"

namespace pulse::codec {
namespace {

class Encoder final : public GroupEncoder {
 public:
  explicit Encoder(Id id) : frame_(id) {}

  ChunkScan add(Dtype dtype, ByteView before, ByteView after, uint8_t* advance) override {
    check_chunk(dtype, before, after);
    if (before.empty()) {
      return {{0, add_dense(dtype, after, advance)},
              static_cast<uint32_t>(after.size() / element_bytes(dtype)),
              {count_non_finite(dtype, after)}};
    }
    const std::optional<uint32_t> rewritten = rewritten_elements(dtype, before, after);
    if (!rewritten) {
      HostComparison comparison(dtype, before, after);
      return add({dtype, static_cast<uint32_t>(after.size())}, comparison, advance);
    }
    const uint64_t old_crc = crc64(before);
    // Before `add_dense`, which may overwrite the old bytes.
    const NonFiniteChange non_finite = non_finite_change(dtype, before, after);
    return {{old_crc, add_dense(dtype, after, advance)}, *rewritten, non_finite};
  }

  ChunkScan add(ChunkShape shape, Comparison& comparison, uint8_t* advance) override {
    const Dtype dtype = shape.dtype;
    const unsigned lane_bytes = lane_format(dtype).bytes;
    ChangeList& changes = *changes_;
    const uint64_t crc = frame_.scan(dtype, comparison, changes);
    ByteView body;
    const auto write_dense = [&] {
      body = dense_writer_.pack(dtype, comparison.after());
      return body.size();
    };
    if (frame_.add_changes(shape, changes, write_dense)) {
      keep_dense(body);
    }
    if (changes.count == 0) return {{crc, crc}, 0};
    const std::span<const uint32_t> lanes(changes.lanes.data(), changes.count);
    if (advance != nullptr)
      scatter(lane_bytes, lanes, {changes.values.data(), changes.count}, advance);
    const uint64_t flips =
        kernels().crc_of_flips(lane_bytes, shape.bytes, lanes, changes.flips.data());
    return {
        {crc ^ flips, crc}, changed_elements(dtype, changes), non_finite_change(dtype, changes)};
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

  // Returns the chunk's CRC.
  uint64_t add_dense(Dtype dtype, ByteView chunk, uint8_t* advance) {
    const uint64_t crc = crc64_from_memory(chunk);  // First, to pull the chunk into cache.
    const ByteView body = dense_writer_.pack(dtype, chunk);
    frame_.add_dense(body.size());
    keep_dense(body);
    if (advance != nullptr) std::memmove(advance, chunk.data(), chunk.size());
    return crc;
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

}  // namespace pulse::codec
