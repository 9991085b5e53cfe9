#pragma once

#include "holder/mirror.h"
#include "publish/ledger.h"
#include "publish/ranks.h"
#include "publish/upload.h"

namespace pulse {

struct Receipt::Impl {
  VersionInfo info;
  Seconds encode_time{};
  bool starts_anchor = false;
  pid_t process = 0;
  Task commit;
  std::atomic<bool> failure_was_thrown = false;
  // Set before `commit` is done.
  std::optional<Manifest> manifest;
  std::optional<Commit> committed;
};

// A version whose weights have been read.
struct Outgoing {
  std::shared_ptr<Receipt::Impl> receipt;
  std::shared_ptr<Upload> upload;
  std::vector<std::string> names;  // By the numbers that the upload's groups use.
  // On the leading rank.
  Manifest draft;
  LayoutPtr base_layout;
  LayoutPtr layout;
};

// A publisher's background work: commits in order, anchors behind them, and upkeep. Its methods are
// for the publisher's own thread, and every rank makes the same calls to `send`.
class Outbox {
 public:
  // `ledger` is null but on the leading rank. All the arguments outlive the outbox.
  Outbox(const Stream& stream, const PublisherOptions& options, const Ranks& ranks, Ledger* ledger);
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox() { stop(); }

  // An upload that sends each object as soon as it is full.
  std::shared_ptr<Upload> new_upload(const std::string& folder, bool full);
  // An anchor, if the receipt says so, is made from the mirror, which must then hold still until
  // `release_mirror`.
  void send(Outgoing version, const Mirror& mirror);
  void release_mirror(const Cancel& cancel);

  // Forgets versions that are committed, and returns how many are left.
  size_t waiting();
  void wait_for_oldest(const Cancel& cancel);
  [[nodiscard]] bool has_failure() const;
  // Waits for every version, forgets them, and returns a failure that has not been thrown.
  std::exception_ptr drain(const Cancel& cancel);

  [[nodiscard]] bool anchor_in_flight() const { return !anchor_.done(); }
  void wait_for_anchor(const Cancel& cancel) const;
  // Waits for the anchor and for upkeep. Returns the failure of the last anchor, once.
  std::exception_ptr finish_upkeep(const Cancel& cancel);

  // Drops whatever is not yet done.
  void stop();

 private:
  void commit(const Outgoing& version, std::chrono::steady_clock::time_point sent);
  void start_anchor(const Outgoing& version, const Mirror& mirror);
  void upload_anchor(Upload& upload, const Task& compression, std::span<const std::string> names,
                     const Manifest& manifest, const LayoutPtr& layout);
  void yield_to_patches() const;
  void start_upkeep(const std::optional<Manifest>& before, const Manifest& committed);
  void collect_garbage();

  const Stream& stream_;
  const PublisherOptions& options_;
  const Ranks& ranks_;
  Ledger* ledger_;
  Cancel stop_;
  std::deque<std::shared_ptr<Receipt::Impl>> waiting_;
  std::atomic<size_t> uncommitted_ = 0;
  Task compression_;
  Task anchor_;
  // Touched by commits, and by the publisher's thread only when there are none.
  Task scrub_;
  Task collection_;
  uint64_t commits_since_collection_ = 0;
  bool has_committed_ = false;
  Pool transfers_;
  Pool anchor_transfers_;
  Pool commits_;
  Pool compressions_;
  Pool anchors_;
  Pool upkeep_;
};

}  // namespace pulse
