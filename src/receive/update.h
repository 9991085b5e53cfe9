#pragma once

#include <atomic>

#include "patch/model_writer.h"
#include "receive/catch_up.h"

namespace pulse {

// What a subscriber believes of the engine that it serves.
class Engine {
 public:
  // The position and layout of the last commit. Empty while the engine must not serve.
  [[nodiscard]] const std::optional<Holding>& holds() const { return holds_; }
  [[nodiscard]] bool is_at(const std::optional<Position>& position) const {
    return holds_ && holds_->position == position;
  }
  // Any thread may ask this one.
  [[nodiscard]] std::optional<uint64_t> version() const {
    const uint64_t version = version_;
    return version == kNone ? std::nullopt : std::optional(version);
  }

  void take(const Position& position, LayoutPtr layout) {
    holds_ = {position, std::move(layout)};
    version_ = position.version;
  }
  void lose() {
    holds_.reset();
    version_ = kNone;
  }

 private:
  static constexpr uint64_t kNone = UINT64_MAX;

  std::optional<Holding> holds_;
  std::atomic<uint64_t> version_ = kNone;
};

struct Update::Impl {
  // What goes when the subscriber stages again.
  struct Contents {
    CaughtUp version;
    std::unique_ptr<ModelWriter> writer;
    bool written = false;
  };

  // Throws if the update has lapsed, or there is no such tensor.
  [[nodiscard]] const Decoded& decoded(std::optional<size_t> tensor = {}) const;

  // Does all that can be done ahead of writing to `model`, which must stay until then. One that
  // does not fit is left for `write` to refuse.
  void prepare(const LiveModelPtr& model, const Cancel& cancel);
  // Writes and commits. With `check_again`, it does not trust what `prepare` found.
  void write(const LiveModelPtr& model, bool check_again);
  void commit();

  Arrival arrival;
  Position position;
  LayoutPtr layout;
  std::optional<Position> from;  // The version that the engine held when this was staged.
  std::shared_ptr<Engine> engine;
  RunOptions run;
  std::optional<Contents> contents;
  bool committed = false;
  pid_t process = ::getpid();
};

}  // namespace pulse
