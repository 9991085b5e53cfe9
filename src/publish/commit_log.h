#pragma once

#include "base/file.h"
#include "publish/context.h"
#include "publish/lease.h"
#include "pulse/publisher.h"
#include "stream/history.h"

namespace pulse {

// Commits versions to the stream, on the leading rank. It holds the lease, finds the head (the
// newest committed version), and stops this writer if another has taken the stream. Only one of
// `open`, `commit` and `close` may run at a time. Any thread may call the rest.
class CommitLog {
 public:
  explicit CommitLog(const PublisherContext& context);

  [[nodiscard]] const std::string& writer() const { return writer_; }

  struct View {
    std::optional<Manifest> head;  // As far as this writer knows. Empty for a new stream.
    // If false, the head's manifest is damaged, and only its stream, version and hash are right.
    bool head_is_readable = true;
    // Another manifest took the number of the last commit, and this writer may build on that one.
    bool may_follow_winner = false;
    AnchorMark anchor;
    uint64_t anchor_needed_from = 0;  // Readers need a full copy of this version or a later one.
  };
  [[nodiscard]] View view() const;

  // Takes the lease, and finds the head to build on. Throws kFenced or kStreamReplaced if this
  // writer may not. It must be called again after a commit has thrown.
  void open(const Cancel& cancel);
  // Whether a check of at most a second finds a version after the head, or another stream. Never
  // throws.
  [[nodiscard]] bool seems_overtaken(const Cancel& cancel) const;

  // Fills in the fields that depend on earlier commits, and commits. Returns the stored bytes.
  Bytes commit(Manifest draft, const Cancel& cancel);
  void record_anchor(const Manifest& manifest, const Payload& data, const Cancel& cancel);
  // Asks for an anchor of this version or a later one. Returns false if there is one already, or
  // one has been asked for.
  bool need_anchor(uint64_t version);
  void report_damage(uint64_t anchor_needed_from, const std::string& cause);

  // Releases the lease. Without `may_wait`, it does so only if the store answers at once. If the
  // run has `crashed`, the state folder goes on saying that it is running.
  void close(bool may_wait, bool crashed);

 private:
  // The run that made this writer's last commit.
  enum class Origin : uint8_t {
    kThisProcess,
    kClosedRun,
    kCrashedRun,
    kOtherLocation,  // The state folder was last used with another stream's address.
  };
  struct OwnCommit {
    Position position;
    Origin origin = Origin::kThisProcess;
  };

  void load_state();
  void save_state(bool running = true) const;
  void check_store(const Cancel& cancel);
  View find_head(const Cancel& cancel);
  void check_own_commit(History& history, std::optional<uint64_t>& newest);
  void forget_own_commit();
  void read_head(History& history, uint64_t newest, View& found) const;
  void check_may_follow(const Manifest& head, const Cancel& cancel);
  void find_needed_anchor(View& found, const Cancel& cancel) const;
  void check_head_is_there(const Manifest& head, const Cancel& cancel);
  [[nodiscard]] std::optional<Manifest> winner_of(uint64_t version, const Cancel& cancel) const;
  void confirm_last_commit(const Cancel& cancel);
  void note_committed(const Manifest& manifest, const Cancel& cancel);
  void try_to(std::string_view action, const std::function<void()>& step) const;
  [[noreturn]] void fail_overtaken(const Error& cause);

  const PublisherContext& context_;
  RetryingStore& store_;
  const PublisherOptions& options_;
  fs::path state_;  // The file with the writer's id and last commit. Empty if there is none.
  std::string writer_;
  bool store_is_checked_ = false;
  Bytes unconfirmed_;  // A manifest that was sent, with no answer yet on whether it was created.
  std::optional<Error> stopped_;
  mutable std::mutex saving_;
  mutable std::mutex mutex_;
  std::optional<OwnCommit> own_;
  View view_;
  Lease lease_;
};

}  // namespace pulse
