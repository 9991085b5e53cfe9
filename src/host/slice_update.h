#pragma once

#include "host/client.h"
#include "patch/model_writer.h"

namespace pulse::host {

// The memory in which a rank keeps some of its slices as plain bytes. The slices are the tensors of
// a model of their own, which the code that writes any model can write.
class SliceTarget {
 public:
  // Tensor i of `memory` holds the slice numbered `slices[i]`, and outlives this.
  SliceTarget(const RankSlices& all, std::vector<size_t> slices, const LiveModel& memory);

  [[nodiscard]] const std::vector<size_t>& slices() const { return numbers_; }
  [[nodiscard]] const LayoutPtr& layout() const { return layout_; }
  [[nodiscard]] const LiveModelPtr& model() const { return model_; }

 private:
  std::vector<size_t> numbers_;
  LayoutPtr layout_;
  LiveModelPtr model_;
};

// `crc_shares` for the slices with these numbers, which `memory` holds in that order.
std::vector<uint64_t> crc_shares(const RankSlices& all, std::span<const size_t> slices,
                                 const LiveModel& memory, const RunOptions& run);

// A version that the host has staged, as one rank's slices. What reads the service or its mirror is
// right only while the rank's lease lasts.
class SliceUpdate {
 public:
  SliceUpdate(std::shared_ptr<Client> client, Grant grant, MirrorFiles files, RunOptions run);
  SliceUpdate(const SliceUpdate&) = delete;
  SliceUpdate& operator=(const SliceUpdate&) = delete;
  ~SliceUpdate();

  [[nodiscard]] const Grant& grant() const { return grant_; }

  // Fetches the target's changes, and does all that need not wait for the engine's pause.
  void prepare(std::shared_ptr<const SliceTarget> target);
  // Writes the prepared target. With a mirror it checks every slice against the version, and mends
  // those that differ. Without one, the caller must check the shares of the tensors' CRCs.
  void write() const;

  // All of a slice.
  void read(size_t slice, MutableByteView out) const;
  // These two need a mirror, and give the whole tensor that a slice is in.
  [[nodiscard]] ByteView tensor_of(size_t slice) const;
  [[nodiscard]] Pages writable_tensor_of(size_t slice) const;

 private:
  class MappedTensors;
  class TargetWeights;

  [[nodiscard]] ByteView read_slice(size_t slice, uint64_t offset, MutableByteView scratch) const;
  [[nodiscard]] std::unique_ptr<StagedChanges> fetch_changes();

  std::shared_ptr<Client> client_;
  std::shared_ptr<const RankSlices> wanted_;
  Grant grant_;
  MirrorFiles files_;
  RunOptions run_;
  std::unique_ptr<MappedTensors> mirror_;

  std::shared_ptr<const SliceTarget> target_;
  std::unique_ptr<TargetWeights> weights_;
  std::vector<Pages> lists_;  // Not on the heap, which would keep the memory between updates.
  Decoded decoded_;
  std::optional<ModelWriter> checked_writer_;  // With a mirror.
  std::optional<ScatterPlan> scatter_;         // Without.
};

}  // namespace pulse::host
