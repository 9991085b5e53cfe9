#pragma once

#include "base/fork_guard.h"
#include "publish/commit_log.h"
#include "publish/full_copy.h"
#include "publish/upkeep.h"
#include "publish/upload.h"

namespace pulse {

struct Receipt::Impl {
  VersionInfo info;
  Seconds encode_time{};
  bool starts_anchor = false;
  ForkGuard fork;
  Task commit;
  std::atomic<bool> failure_was_thrown = false;
  // The commit sets these two if it succeeds. Read them only once it is done.
  std::optional<Manifest> manifest;
  std::optional<Commit> committed;
};

// A version whose weights have been read, and which is not yet committed.
struct PendingVersion {
  std::shared_ptr<Receipt::Impl> receipt;
  std::shared_ptr<Upload> upload;
  std::vector<std::string> names;  // Of the tensors, by the numbers that the upload's groups use.
  // Only the leading rank uses the rest.
  Manifest draft;
  LayoutPtr base_layout;
  LayoutPtr layout;
  std::optional<Hash> sha256;
  std::vector<uint64_t> crcs;  // Of the layout's tensors.
  OpenBasePtr base_model;      // On every rank, if the version's full copy or anchor builds on it.
};

// Uploads versions in the background, and commits them in order. Only the publisher's own thread
// calls it, unless a method says otherwise. Every rank adds the same versions.
class CommitQueue {
 public:
  // `log` and `upkeep` are null except on the leading rank. All the arguments outlive the queue.
  CommitQueue(const PublisherContext& context, CommitLog* log, Upkeep* upkeep);

  // Starts a preparation: a job that must end before the next version begins, such as opening the
  // stream. It runs on the thread that commits, so the queue must be empty.
  void prepare(std::function<void(const Cancel&)> job);
  [[nodiscard]] const Task& preparation() const { return preparation_; }
  // Forgets a preparation that is done, and returns what it threw.
  std::exception_ptr take_preparation_failure();
  // Cancels the preparation, waits until it has told the other ranks, and returns what it threw.
  std::exception_ptr drop_preparation(const Cancel& cancel);

  // An upload that sends each object as soon as it is full.
  std::shared_ptr<Upload> new_upload(const std::string& folder, bool full);
  void add(const PendingVersion& version);

  // Counts the first version that is not committed and all after it, including any that failed.
  [[nodiscard]] size_t waiting() const;
  // Whether any version is still being uploaded or committed. Any thread may ask.
  [[nodiscard]] bool is_busy() const { return in_progress_ > 0; }
  [[nodiscard]] Task oldest_commit() const;
  void wait_for_all(const Cancel& cancel) const;
  [[nodiscard]] bool has_failure() const;
  // The first failure, which caused any later ones. Null if a receipt has already thrown one.
  [[nodiscard]] std::exception_ptr unreported_failure() const;
  // Forgets all versions except the newest `count`. The leading rank has seen the others end.
  void forget_all_but(size_t count);

  // Waits for the threads. Call it once the context's `stop` is cancelled.
  void join();

 private:
  void commit(const PendingVersion& version, std::chrono::steady_clock::time_point added);

  const PublisherContext& context_;
  CommitLog* log_;
  Upkeep* upkeep_;
  Cancel stop_preparing_;
  std::deque<std::shared_ptr<Receipt::Impl>> waiting_;
  std::atomic<size_t> in_progress_ = 0;
  Task preparation_;
  Pool commits_;
  Pool transfers_;
};

}  // namespace pulse
