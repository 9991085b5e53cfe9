#pragma once

#include "publish/outbox.h"
#include "publish/plan.h"
#include "stream/density_watch.h"

// What a publisher and its drafts share.
namespace pulse {

struct Publisher::Impl {
  Impl(Stream location, PublisherOptions given);

  // Throws unless the publisher can take a call.
  void check_usable() const;
  // On the leading rank. Reuses the last layout if nothing has changed.
  LayoutPtr standard_layout(std::vector<TensorInfo> tensors, const Aliases& aliases,
                            const Packaging& packaging);

  // The rounds that open a version. The plan that comes back is to skip, to patch, or full.
  Plan agree_on_plan(const VersionOptions& version, const std::optional<std::vector<Shard>>& shards,
                     const Cancel& cancel);

  Stream stream;
  PublisherOptions options;
  Ranks ranks;
  std::optional<Mirror> mirror;
  std::optional<Ledger> ledger;
  Outbox outbox;
  pid_t process;
  bool drafting = false;
  bool closed = false;
  bool mirror_on_gpu = false;  // For tensors that come from one.

  // On the leading rank.
  std::optional<Manifest> tip;  // The newest version, committed or on its way.
  bool may_restore = false;     // The tip was found in the stream, and nothing has been sent since.
  DensityWatch density;

  bool said_gpu_is_full = false;

 private:
  struct LastLayout {
    Packaging packaging;
    LayoutPtr layout;
  };

  Ledger* open_state();
  Plan decide_plan(const VersionOptions& version, const std::vector<Bytes>& messages,
                   const Cancel& cancel);
  void find_tip(const Cancel& cancel);
  bool restore(const Plan& plan, const std::optional<std::vector<Shard>>& shards,
               const Cancel& cancel);

  std::optional<LastLayout> last_layout_;
};

struct Draft::Impl {
  Impl(std::shared_ptr<Publisher::Impl> owner, Plan agreed, VersionOptions given,
       std::optional<std::vector<Shard>> declared, const Cancel& token);

  // A run of a shard, and how to read it.
  struct Input {
    const Shard* shard;
    uint64_t offset;
    uint64_t bytes;
    TensorReader read;
    GpuPointer gpu;  // In place of `read`: the run's first byte, with no strides.
  };
  void add(std::span<const Input> inputs);
  // `layout` is that of a checkpoint's files, or null for the standard one.
  Receipt finish(const Packaging& packaging, const LayoutPtr& layout);
  void abandon(const std::string& reason) noexcept;

 private:
  // One of this rank's shards.
  struct Progress {
    Shard shard;
    uint64_t next = 0;
    Mirror::Slot* slot = nullptr;
    bool has_base = false;
  };

  size_t accept(const Input& input);
  void take_mirror();
  Segment segment_for(const Input& input, size_t number);
  Bytes report(const Packaging& packaging);
  Bytes decide(const std::vector<Bytes>& messages, const Packaging& packaging, Outgoing& outgoing);
  void check_open() const;

  std::shared_ptr<Publisher::Impl> publisher_;
  Plan plan_;
  VersionOptions version_;
  std::optional<std::vector<Shard>> shards_;
  Cancel cancel_;
  bool full_;
  LayoutPtr base_layout_;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  std::shared_ptr<Upload> upload_;
  PatchEncoder encoder_;
  std::vector<Progress> tensors_;
  std::map<std::string, size_t> numbers_;
  std::exception_ptr failure_;
  bool has_mirror_ = false;
  bool ended_ = false;
};

}  // namespace pulse
