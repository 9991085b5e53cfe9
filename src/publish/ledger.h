#pragma once

#include "base/file.h"
#include "pulse/publisher.h"
#include "stream/history.h"

namespace pulse {

// The leading rank's dealings with the stream's history: finding the head, fencing, and commits.
// Only one of `open`, `settle` and `commit` runs at a time; the rest are for any thread.
class Ledger {
 public:
  // `state` is the file that keeps the writer's id and last commit, or empty.
  Ledger(Stream stream, const PublisherOptions& options, fs::path state);

  [[nodiscard]] const std::string& writer() const { return writer_; }

  struct View {
    std::optional<Manifest> head;  // As far as this writer knows. Empty for a new stream.
    bool head_is_readable = true;  // If not, it has only the right stream, version and hash.
    bool must_open = true;
    bool unsettled = false;
    AnchorMark anchor;
    uint64_t anchor_needed_from = 0;  // Readers need a full copy of this version or a later one.
  };
  [[nodiscard]] View view() const;

  // Finds the head to build on. Throws kFenced or kStreamReplaced if this writer may not.
  void open(const Cancel& cancel);
  // Whether another writer has committed after the head, or the stream has been replaced.
  [[nodiscard]] bool is_overtaken(const Cancel& cancel) const;
  // Finishes a commit of unknown outcome, with the same bytes.
  void settle(const Cancel& cancel);

  // Fills in what depends on earlier commits, and commits. Returns the stored bytes.
  Bytes commit(Manifest draft, const Cancel& cancel);
  void record_anchor(const Manifest& manifest, const Payload& data, const Cancel& cancel);
  void report_damage(uint64_t anchor_needed_from, const std::string& cause);

 private:
  void check_store(const Cancel& cancel);
  void check_own_commit(History& history, std::optional<uint64_t>& newest);
  void forget_own_commit();
  void take_head(History& history, uint64_t newest, View& found) const;
  void check_head_is_there(const Manifest& head, const Cancel& cancel);
  [[nodiscard]] std::optional<Manifest> winner_of(uint64_t version, const Cancel& cancel) const;
  void accept(const Manifest& manifest, const Cancel& cancel);
  void save_state() const;
  void try_to(std::string_view action, const std::function<void()>& step) const;
  [[noreturn]] void fail_overtaken(const Error& cause);

  Stream stream_;
  const PublisherOptions& options_;
  fs::path state_;
  std::string writer_;
  std::optional<Position> own_;   // This writer's last commit.
  bool own_is_from_here_ = true;  // It was made at this location, and not only under this state.
  bool has_committed_ = false;    // In this process.
  bool store_is_checked_ = false;
  Bytes unsettled_;
  std::optional<Error> stopped_;
  mutable std::mutex mutex_;
  View view_;
};

}  // namespace pulse
