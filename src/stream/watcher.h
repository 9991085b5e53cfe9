#pragma once

#include "pulse/subscriber.h"
#include "stream/density_check.h"
#include "stream/history.h"

namespace pulse {

// Checks that the stream still has the version at `position`. Throws kStreamReplaced if it was
// recreated or rolled back, and kNotFound if there is no stream at all. Returns false if only that
// version's manifest is lost or damaged.
bool confirm_position(History& history, const Position& position);

// Polls a stream for the version that a reader wants, and remembers enough between polls to make an
// idle one cost a single request.
class Watcher {
 public:
  explicit Watcher(ReaderOptions options) : options_(std::move(options)) {}

  [[nodiscard]] const ReaderOptions& options() const { return options_; }
  [[nodiscard]] std::optional<uint64_t> newest_seen() const { return newest_seen_; }
  // Whether a version has been reached, which shows that the set-up is right.
  [[nodiscard]] bool has_worked() const { return has_worked_; }

  // The selected version is not there, or not yet.
  class Absent : public Error {
   public:
    explicit Absent(const std::string& message) : Error(Code::kNotFound, message) {}
  };

  // Whether the selector leaves the choice to the stream: its newest version, or the channel's.
  static bool is_open(const Selector& selector) {
    return !selector.version && !selector.step && !selector.pin;
  }

  // The pin that the selector leads to, or "".
  [[nodiscard]] std::string pin_of(const Selector& selector) const {
    return is_open(selector) ? options_.channel : selector.pin.value_or("");
  }

  // Finds the selected version, and calls `go` with it. If `go` meets damage and the selector now
  // gives another version, it tries that one. `held` is the version that the reader has. It is
  // checked against the stream first, and cleared if the reader accepts a replaced stream.
  void with_selected_version(const Stream& stream, const Selector& selector,
                             std::optional<Position>& held, const Cancel& cancel,
                             const std::function<void(History&, const ManifestPtr&)>& go);

  // Has the next look check that the stream was not replaced, as only some idle polls do.
  void check_next_time() { last_thorough_.reset(); }

  // Tells the observer if the stream is not authenticated, or if its patches have turned dense.
  void report_arrival(const VersionInfo& info);

 private:
  ManifestPtr find_selected(History& history, const Selector& selector,
                            const std::optional<Position>& held);
  uint64_t find_newest(History& history, const std::optional<Position>& held, bool thorough);
  ManifestPtr select(History& history, const Selector& selector,
                     const std::optional<Position>& held, bool thorough);
  ManifestPtr manifest(History& history, uint64_t version, const std::optional<Position>& held);
  ManifestPtr newest_finite(History& history, const ManifestPtr& newest);
  void refuse_non_finite(const Selector& selector, const Manifest& manifest);

  struct FiniteSearch {
    ManifestPtr newest;
    ManifestPtr found;  // Null if there is none.
  };
  struct StepSearch {
    uint64_t step;
    uint64_t newest;
    std::optional<uint64_t> found;
  };

  ReaderOptions options_;
  std::optional<uint64_t> newest_seen_;
  ManifestPtr last_selected_;
  std::optional<StepSearch> last_search_;
  FiniteSearch last_finite_search_;
  std::optional<Hash> last_refused_;  // The manifest that `refuse_non_finite` last warned of.
  std::optional<std::chrono::steady_clock::time_point> last_thorough_;
  unsigned polls_since_thorough_ = 0;
  bool has_worked_ = false;
  DensityCheck density_;
};

}  // namespace pulse
