#include "publish/checkpoints.h"

#include <algorithm>

#include "checkpoint/cast.h"
#include "checkpoint/completeness.h"
#include "checkpoint/step.h"
#include "patch/checkpoint_notes.h"
#include "publish/archive.h"
#include "publish/draft.h"

namespace pulse {
namespace {

Receipt send_weights(const std::shared_ptr<Publisher::Impl>& publisher, const Weights& weights,
                     const VersionOptions& version, const JobLog* jobs, const Cancel& cancel) {
  const LayoutPtr& layout = weights.layout();
  std::vector<Shard> shards;
  for (const TensorInfo& info : layout->tensors()) shards.push_back({info, 0, info.bytes()});
  std::vector<Draft::Impl::Input> inputs;
  for (const Shard& shard : shards)
    inputs.push_back({&shard, 0, shard.end, reader_of(weights, inputs.size())});

  Plan plan =
      publisher->begin(Publisher::Impl::WeightsFrom::kCheckpoint, version, shards, cancel).value();
  if (jobs != nullptr) jobs->check_may_publish(plan.stream);
  auto begun = std::make_unique<Draft::Impl>(publisher, std::move(plan), version, shards, cancel);
  Draft::Impl& draft = *begun;
  const Draft abandons_on_failure(std::move(begun));
  draft.add(inputs);
  weights.check_unchanged();
  return draft.finish({}, layout);
}

Receipt send_or_rebuild(const std::shared_ptr<Publisher::Impl>& publisher, const Weights& weights,
                        const VersionOptions& version, const JobLog* jobs, const Cancel& cancel) {
  const Mirror& mirror = publisher->mirror(cancel);
  const bool unchecked = mirror.needs_check();
  try {
    return send_weights(publisher, weights, version, jobs, cancel);
  } catch (const Error& error) {
    if (!unchecked || mirror.label() || error.code() != Code::kCorrupt) throw;
  }
  publisher->forget_damaged_mirror();
  return send_weights(publisher, weights, version, jobs, cancel);
}

void check_takes_checkpoints(const Publisher::Impl& publisher) {
  publisher.check_usable();
  if (!publisher.ranks().alone())
    fail(Code::kInvalidArgument, "a checkpoint is published by one process, not by ranks");
}

void note_if_mostly_f32(const Layout& layout, const Observer& observer) {
  uint64_t bytes = 0;
  for (const TensorInfo& info : layout.tensors())
    bytes += info.dtype == Dtype::kF32 ? info.bytes() : 0;
  if (bytes * 2 <= layout.total_bytes()) return;
  observer.note(
      "these weights are F32, of which nearly all change at each step; the dtype bfloat16 makes "
      "far smaller patches");
}

}  // namespace

Receipt publish_weights(const std::shared_ptr<Publisher::Impl>& publisher, const Weights& weights,
                        const VersionOptions& version, JobLog* jobs, const Cancel& cancel) {
  // The second try is for a version that lost its number, and so is certainly not in the stream.
  for (bool may_retry = true;; may_retry = false) {
    Receipt receipt = send_or_rebuild(publisher, weights, version, jobs, cancel);
    try {
      const std::string stream_id = receipt.wait(cancel).info.stream_id;
      if (jobs != nullptr) jobs->record(stream_id);
      return receipt;
    } catch (const Error& error) {
      if (!may_retry || !publisher->may_build_on_winner()) throw;
      publisher->options().observer.warn(fmt::format("{}; trying again", error.what()));
    }
  }
}

Receipt Publisher::publish_checkpoint(const fs::path& checkpoint, const VersionOptions& version,
                                      const Cancel& cancel, const Cast& cast) {
  check_takes_checkpoints(*impl_);
  const PublisherOptions& options = impl_->options();
  const std::optional<Mirror::Label>& last = impl_->mirror(cancel).label();
  const std::shared_ptr<const Checkpoint> source =
      Checkpoint::open(checkpoint, {.similar = last ? last->layout : nullptr});
  check_complete(*source, checkpoint, last ? last->layout.get() : nullptr);
  VersionOptions labelled = version;
  if (!labelled.step) labelled.step = checkpoint_step(checkpoint);
  note_left_out(*source, options.observer);
  JobLog jobs(options, checkpoint, labelled.step, *source);
  return publish_weights(impl_, *cast_checkpoint(source, cast), labelled, &jobs, cancel);
}

void Publisher::publish_checkpoints(const std::vector<fs::path>& checkpoints,
                                    const std::function<void(const ArchivedCheckpoint&)>& on_each,
                                    const VersionOptions& version, const Cancel& cancel,
                                    const Cast& cast) {
  check_takes_checkpoints(*impl_);
  if (version.step) {
    fail(Code::kInvalidArgument, "several checkpoints cannot be given one step; each has its own");
  }
  const PublisherOptions& options = impl_->options();
  const RunOptions run{options.threads, cancel, options.observer};
  const std::vector<SavedStep> saves = in_step_order(checkpoints);
  impl_->flush(cancel);
  const ArchiveIndex stored(impl_->stream(), options.key, run);
  // Workers take the newest version, so the stream must end with the last checkpoint that still
  // counts, and not with a step that was only filled in.
  const SavedStep* last = &saves.back();
  while (last != saves.data() && stored.was_undone(*last, cast)) --last;
  bool has_published = false;
  bool ends_on_earlier = false;  // An earlier run filled in a step, and was stopped.
  for (const SavedStep& save : saves) {
    std::optional<VersionInfo> found = stored.find(save, cast);
    if (found && (has_published || ends_on_earlier) && &save == last) found.reset();
    if (found) {
      ends_on_earlier = ends_on_earlier || (stored.is_newest(*found) && !found->reverts_to);
      on_each({save.path, *std::move(found)});
      continue;
    }
    if (&save == last) stored.warn_if_behind(save);
    const Receipt receipt = publish_checkpoint(save.path, version, cancel, cast);
    if (!cast.dtype && !has_published)
      note_if_mostly_f32(*impl_->mirror(cancel).label()->layout, options.observer);
    has_published = true;
    on_each({save.path, receipt.info(), receipt});
  }
}

}  // namespace pulse
