#pragma once

#include "publish/anchor_writer.h"
#include "publish/plan.h"
#include "publish/stream_base.h"
#include "stream/density_check.h"

// This folder is the writing side of a stream. Publisher::Impl owns all of its parts, and asks
// `next_action` (plan.h) what to do before each version. A Draft encodes one version's weights
// against the mirror into an Upload. In the background, the CommitQueue commits versions in order
// through the CommitLog, which holds the Lease. The AnchorWriter uploads full copies, and Upkeep
// looks for damage and collects garbage. StreamBase decides whether a full copy builds on the
// stream's base model.
namespace pulse {

// The digests and sizes of a version, once all ranks have read their shards of it.
struct VersionSummary {
  State state;
  ChangeCounts counts;
  uint64_t bytes = 0;
  NonFinite non_finite;
  bool must_count_non_finite = false;  // `non_finite` is not known until the ranks have counted.
};

// For one thread at a time. Every rank makes the same calls.
struct Publisher::Impl {
 public:
  // With no state folder, the mirror has `stateless` backing.
  Impl(Stream stream, PublisherOptions options,
       Mirror::Backing stateless = Mirror::Backing::kMemory);

  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] StreamBase& base_model() { return base_model_; }
  // On the leading rank: the version that a draft follows. Null for the first.
  [[nodiscard]] const Manifest* newest() const { return newest_ ? &*newest_ : nullptr; }
  // Says that the versions from now on put back the weights of this one.
  void mark_as_revert(uint64_t version) { reverts_to_ = version; }

  [[nodiscard]] const PublisherOptions& options() const { return options_; }
  [[nodiscard]] const Ranks& ranks() const { return ranks_; }
  [[nodiscard]] bool is_forked() const { return fork_.in_child(); }
  [[nodiscard]] bool is_closed() const { return phase_ == Phase::kClosed; }
  // Throws unless a version can begin.
  void check_usable() const;

  // Whether tensors that come from a GPU keep their mirror there.
  void keep_mirror_on_gpu(bool wanted) { mirror_on_gpu_ = wanted; }
  [[nodiscard]] bool mirror_is_on_gpu() const { return mirror_on_gpu_; }
  void warn_once_that_gpu_is_full(int ordinal);

  // The layout of a version that comes from memory, on the leading rank. Reuses the last one if
  // nothing has changed.
  LayoutPtr layout_for(std::vector<TensorInfo> tensors, const Aliases& aliases,
                       const Packaging& packaging);

  // Where a version's weights come from. A checkpoint is never skipped. It can also be read a
  // second time, so a mirror from an earlier process need not be checked first: the encoder finds
  // any damage, and the version is then encoded again.
  enum class WeightsFrom : uint8_t { kMemory, kCheckpoint };
  // Agrees with the other ranks on the next version. Empty if the step is skipped.
  std::optional<Plan> begin(WeightsFrom from, const VersionOptions& version,
                            const std::optional<std::vector<Shard>>& shards, const Cancel& cancel);
  // `send` or `end_draft` must follow.
  std::shared_ptr<Upload> start_draft(const Plan& plan);
  // Waits for any work in the background that writes the mirror.
  [[nodiscard]] const Mirror& mirror(const Cancel& cancel) const;
  // Gives a draft the mirror to write to. From now until `send`, the mirror holds no version.
  Mirror& take_mirror(const Cancel& cancel);
  void forget_damaged_mirror();
  Receipt send(const Plan& plan, const VersionOptions& version, const VersionSummary& read,
               PendingVersion pending);
  void end_draft();

  // Whether the last version failed only because another manifest took its number, and this writer
  // may build on that one.
  [[nodiscard]] bool may_build_on_winner() const;
  void flush(const Cancel& cancel);
  // Says that the trainer is closing because of an error, so that its restart needs no flag.
  void mark_as_crashed() { crashed_ = true; }
  void close(const Cancel& cancel);

 private:
  enum class Phase : uint8_t { kIdle, kDrafting, kClosed };
  struct BeginArguments;
  struct Readiness;
  struct LastLayout {
    Packaging packaging;
    LayoutPtr layout;
  };

  void prepare(std::function<void(const Cancel&)> job);
  Readiness readiness(const BeginArguments& call);
  Plan decide(const BeginArguments& call, const std::vector<Readiness>& ranks);
  void take_prepared();
  [[nodiscard]] Situation situation(const BeginArguments& call,
                                    const std::vector<Readiness>& ranks) const;
  [[nodiscard]] AnchorNeed next_anchor_need(const BeginArguments& call) const;
  void carry_out(const Plan& plan, const BeginArguments& call);
  void forget_versions(const Cancel& cancel);
  [[nodiscard]] Manifest draft_manifest(const Plan& plan, const VersionOptions& version,
                                        const VersionSummary& read, bool on_base) const;

  Stream stream_;
  PublisherOptions options_;
  Ranks ranks_;
  std::shared_ptr<RetryingStore> store_;
  Stream retrying_;  // The stream, through `store_`.
  PublisherMetrics metrics_;
  PublisherContext context_;
  StreamBase base_model_;
  std::optional<Mirror> mirror_;  // Empty once the publisher is closed.
  // These two are null except on the leading rank.
  std::unique_ptr<CommitLog> log_;
  std::unique_ptr<Upkeep> upkeep_;
  CommitQueue queue_;
  AnchorWriter anchors_;
  ForkGuard fork_;

  Phase phase_ = Phase::kIdle;
  std::exception_ptr unreported_;  // Why the newest version failed, until a call has thrown that.
  bool last_was_skipped_ = false;
  bool has_sent_ = false;
  bool crashed_ = false;
  bool mirror_on_gpu_ = false;
  bool said_gpu_is_full_ = false;

  // The rest are used only on the leading rank.
  Base base_ = Base::kUnknown;
  std::optional<Manifest> newest_;  // The newest version, whether committed or pending.
  LayoutPtr last_mirror_layout_;    // The layout of the last version that the mirror held, if any.
  DensityCheck density_;
  std::optional<uint64_t> reverts_to_;
  std::optional<LastLayout> last_layout_;
};

}  // namespace pulse
