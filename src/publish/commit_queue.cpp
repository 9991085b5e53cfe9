#include "publish/commit_queue.h"

#include <algorithm>

namespace pulse {
namespace {

using Clock = std::chrono::steady_clock;

bool has_failed(const Receipt::Impl& receipt) { return receipt.commit.done() && !receipt.manifest; }

}  // namespace

CommitQueue::CommitQueue(const PublisherContext& context, CommitLog* log, Upkeep* upkeep)
    : context_(context),
      log_(log),
      upkeep_(upkeep),
      stop_preparing_(context.stop.child()),
      commits_(context.access().workers(1)),
      transfers_(context.access().workers(context.access().transfers)) {}

void CommitQueue::prepare(std::function<void(const Cancel&)> job) {
  preparation_ = commits_.submit([this, job = std::move(job)] { job(stop_preparing_); });
}

std::exception_ptr CommitQueue::take_preparation_failure() {
  return std::exchange(preparation_, {}).outcome({});
}

std::exception_ptr CommitQueue::drop_preparation(const Cancel& cancel) {
  stop_preparing_.cancel();
  return preparation_.outcome(cancel);
}

std::shared_ptr<Upload> CommitQueue::new_upload(const std::string& folder, bool full) {
  // Smaller objects let a patch's upload start while it is still being encoded.
  const uint64_t object_bytes = context_.access().object_bytes / (full ? 1 : 4);
  auto upload = std::make_shared<Upload>(context_, folder, object_bytes);
  upload->start(transfers_);
  return upload;
}

void CommitQueue::add(const PendingVersion& version) {
  const Task earlier = waiting_.empty() ? Task() : waiting_.back()->commit;
  waiting_.push_back(version.receipt);
  ++in_progress_;
  if (log_ != nullptr) version.upload->send_crc_list(version.crcs);
  version.receipt->commit = commits_.submit([this, version, earlier, added = Clock::now()] {
    try {
      if (earlier.outcome(context_.stop)) {
        fail(Code::kUnavailable,
             "version {} was dropped, since the one before it was not committed",
             version.draft.version);
      }
      commit(version, added);
    } catch (...) {
      --in_progress_;
      context_.metrics.dropped();
      version.upload->cancel();
      throw;
    }
    --in_progress_;
  });
}

void CommitQueue::commit(const PendingVersion& version, Clock::time_point added) {
  const std::string failed = fmt::format("version {} could not be uploaded", version.draft.version);
  std::optional<Manifest> before;
  const auto report = [&] {
    return with_context(failed, [&] { return version.upload->finish(version.names); });
  };
  const auto decide = [&](const std::vector<Bytes>& messages) {
    Manifest draft = version.draft;
    draft.data = with_context(failed, [&] {
      const bool on_base = draft.data.on_base;
      if (on_base) store_base_table(context_.store, *version.base_model, context_.stop);
      return version.upload->store_index(
          draft, version.base_layout.get(), *version.layout, messages,
          on_base ? std::optional(draft.counts.changed) : std::nullopt, context_.stop);
    });
    with_context(failed, [&] { version.upload->wait_for_crc_list(); });
    draft.has_crc_list = true;
    before = log_->view().head;
    return log_->commit(std::move(draft), context_.stop);
  };
  const Manifest manifest =
      Manifest::decode(context_.ranks.agree(Ranks::Channel::kCommit, report, decide));
  context_.store.mark_as_working();
  if (upkeep_ != nullptr) upkeep_->after_commit(before, manifest);
  version.receipt->committed = {manifest.info(), Clock::now() - added};
  context_.metrics.committed(manifest.info(), version.receipt->committed->upload);
  version.receipt->manifest = manifest;
}

size_t CommitQueue::waiting() const {
  const auto is_committed = [](const auto& receipt) {
    return receipt->commit.done() && receipt->manifest;
  };
  return waiting_.end() - std::find_if_not(waiting_.begin(), waiting_.end(), is_committed);
}

Task CommitQueue::oldest_commit() const {
  return waiting_.empty() ? Task() : waiting_.front()->commit;
}

void CommitQueue::wait_for_all(const Cancel& cancel) const {
  for (const auto& receipt : waiting_) static_cast<void>(receipt->commit.outcome(cancel));
}

bool CommitQueue::has_failure() const {
  return std::ranges::any_of(waiting_, [](const auto& receipt) { return has_failed(*receipt); });
}

std::exception_ptr CommitQueue::unreported_failure() const {
  std::exception_ptr first;
  for (const auto& receipt : waiting_) {
    if (receipt->failure_was_thrown) return nullptr;
    if (!first && has_failed(*receipt)) first = receipt->commit.outcome({});
  }
  return first;
}

void CommitQueue::forget_all_but(size_t count) {
  for (; waiting_.size() > count; waiting_.pop_front())
    static_cast<void>(waiting_.front()->commit.outcome({}));
}

void CommitQueue::join() {
  transfers_.stop();
  commits_.stop();
}

}  // namespace pulse
