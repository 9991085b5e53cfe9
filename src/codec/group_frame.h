#pragma once

#include <functional>

#include "codec/sparse.h"

// The parts of a group's encoder, for those that size one chunk under several codecs at once.
namespace pulse::codec {

// All of a group but the bytes of its dense chunks, which lie between the two parts.
class GroupFrame {
 public:
  struct Parts {
    Bytes directory;
    size_t dense_bytes = 0;
    Bytes sparse;

    [[nodiscard]] size_t size() const { return directory.size() + dense_bytes + sparse.size(); }
  };

  explicit GroupFrame(Id id);

  [[nodiscard]] bool takes_base() const { return sparse_ != nullptr; }
  // Lists a chunk's changes, and returns the CRC of `after`. Any codec takes an ascending list
  // that another made, but for the context codec with a dtype that has an exponent.
  uint64_t scan(Dtype dtype, Comparison& comparison, ChangeList& changes) {
    return sparse_->scan(dtype, comparison, changes);
  }
  // Returns whether the chunk went in dense. Calls `dense_bytes` at most once.
  bool add_changes(ChunkShape shape, const ChangeList& changes,
                   const std::function<size_t()>& dense_bytes);
  void add_dense(size_t bytes);

  [[nodiscard]] bool full() const;
  // Starts a new group.
  Parts finish();

 private:
  struct Entry {
    ChunkMode mode;
    size_t length;
  };

  void add_to_run(ChunkMode mode);

  std::unique_ptr<SparseEncoder> sparse_;
  std::vector<Entry> entries_;
  size_t chunk_count_ = 0;
  size_t sparse_changes_ = 0;
  size_t dense_bytes_ = 0;
};

// Fewer than the changed lanes, if an element has two.
uint32_t changed_elements(Dtype dtype, const ChangeList& changes);

}  // namespace pulse::codec
