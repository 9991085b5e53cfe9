#pragma once

#include "publish/non_finite.h"
#include "publish/state.h"

namespace pulse {

// One version while its weights are read and encoded against the mirror.
struct Draft::Impl {
  Impl(std::shared_ptr<Publisher::Impl> owner, Plan agreed, VersionOptions given,
       std::optional<std::vector<Shard>> declared, const Cancel& token);

  // If so, abandoning it before any `add` and beginning again with the shards gives a small patch.
  [[nodiscard]] bool wants_shards() const { return plan_.wants_shards; }

  // Consecutive bytes of a shard, and how to read them.
  struct Input {
    const Shard* shard;
    uint64_t offset;
    uint64_t bytes;
    TensorReader read;
    GpuPointer gpu;  // If set, it replaces `read`: the first of those bytes, with no strides.
  };
  void add(std::span<const Input> inputs);
  // `layout` is that of a checkpoint's files, or null for the standard one.
  Receipt finish(const Packaging& packaging, const LayoutPtr& layout);
  void abandon(const std::string& reason) noexcept;

 private:
  // How much of one of this rank's shards has been read.
  struct ShardProgress {
    Shard shard;
    uint64_t next = 0;
    Mirror::Slot* slot = nullptr;
    bool has_base = false;
  };

  size_t check_input(const Input& input);
  void take_mirror();
  Segment segment_for(const Input& input, size_t number);
  Bytes report(const Packaging& packaging);
  Bytes decide(const std::vector<Bytes>& messages, const Packaging& packaging,
               PendingVersion& pending);
  void settle_non_finite(VersionSummary& read) const;
  void encode_again(VersionSummary& read, PendingVersion& pending);
  [[nodiscard]] RunOptions run() const;
  void check_open() const;

  std::shared_ptr<Publisher::Impl> publisher_;
  Plan plan_;
  VersionOptions version_;
  std::optional<std::vector<Shard>> shards_;
  Cancel cancel_;
  bool full_;
  // A full version that may build on the base model is encoded from the mirror, once that is
  // decided. The first pass only fills the mirror, since an iterator cannot be read twice.
  bool encodes_twice_;
  NonFiniteEvidence non_finite_;  // Of all ranks, on the leading one.
  size_t slots_before_ = 0;
  LayoutPtr base_layout_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  PatchEncoder encoder_;
  std::shared_ptr<Upload> upload_;
  std::vector<ShardProgress> tensors_;
  std::map<std::string, size_t> numbers_;
  std::exception_ptr failure_;
  Mirror* mirror_ = nullptr;  // Null until the draft first writes to the mirror.
  bool ended_ = false;
};

}  // namespace pulse
