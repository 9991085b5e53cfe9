#include "follow/follow.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "base/fail.h"
#include "follow/courier.h"

namespace pulse {
namespace {

// After this many failures of the command, a newer version may take the place of the one that
// fails, so that one version which the engine rejects cannot hold it back for ever.
constexpr unsigned kTriesOfOneVersion = 3;
constexpr Seconds kShortestBackoff{0.25};

bool may_pass(Code code, bool has_pulled) {
  switch (code) {
    case Code::kNotFound:
    case Code::kUnavailable:
    case Code::kTimeout:
    case Code::kCorrupt:
    case Code::kWrongBase:
      return true;
    // At the start these mean a wrong set-up. Later they mean an expired token, a forged object or
    // a full disk, through which the weights in hand should go on being served.
    case Code::kDenied:
    case Code::kUntrusted:
    case Code::kIo:
      return has_pulled;
    case Code::kInvalidArgument:
    case Code::kUnsupported:
    case Code::kFenced:
    case Code::kStreamReplaced:
    case Code::kCancelled:
      return false;
  }
  return false;
}

class Follower {
 public:
  Follower(Courier& courier, const DeliveryOptions& delivery, const FollowOptions& options,
           const Cancel& cancel)
      : courier_(courier), delivery_(delivery), options_(options), cancel_(cancel) {}

  void run() {
    for (;;) {
      cancel_.check();
      if (!courier_.pending() || failed_commands_ >= kTriesOfOneVersion) try_pull();
      if (const std::optional<Delivery> delivered = try_command()) {
        if (options_.on_delivery) options_.on_delivery(*delivered);
        if (options_.until && delivered->arrival.info.version >= *options_.until) return;
      }
      if (pulled_ && courier_.status().failures == 0) report_recovery();
      cancel_.sleep(pause());
    }
  }

 private:
  void try_pull() {
    try {
      pulled_ = false;
      courier_.pull();
      pulled_ = true;
    } catch (const Error& error) {
      if (!may_pass(error.code(), courier_.status().folder_version.has_value())) throw;
      const bool early = error.code() == Code::kNotFound && is_early();
      retry_later(error, early);
      // A restart must not cost a worker the weights that it could have gone on serving.
      if (!early && !courier_.status().folder_version && !std::exchange(has_recalled_, true))
        courier_.recall();
    }
  }

  std::optional<Delivery> try_command() {
    if (!courier_.pending()) return std::nullopt;
    try {
      Delivery delivered = courier_.hand_over();
      failed_commands_ = 0;
      return delivered;
    } catch (const Error& error) {
      if (error.code() == Code::kCancelled) throw;
      ++failed_commands_;
      retry_later(error, false);
      return std::nullopt;
    }
  }

  // Whether the trainer has yet to publish what is wanted.
  [[nodiscard]] bool is_early() const {
    const std::optional<uint64_t>& newest = courier_.status().newest_version;
    return !newest || delivery_.selector.version > newest;
  }

  void retry_later(const Error& error, bool early) {
    courier_.record_retry(error);
    backoffs_ = early ? 0 : backoffs_ + 1;
    if (std::exchange(last_reported_, error.what()) == error.what()) return;
    if (early) {
      delivery_.reader.observer.note(fmt::format("waiting: {}", error.what()));
    } else {
      delivery_.reader.observer.warn(fmt::format("{}; retrying", error.what()));
    }
  }

  void report_recovery() {
    if (std::exchange(backoffs_, 0) > 0) delivery_.reader.observer.note("following again");
    last_reported_.clear();
  }

  Seconds pause() {
    if (backoffs_ == 0) return options_.poll;
    const Seconds first = std::max(options_.poll, kShortestBackoff);
    const Seconds doubled = first * std::exp2(std::min(backoffs_ - 1, 32U));
    const Seconds longest = std::max(options_.longest_backoff, options_.poll);
    // Jitter keeps a fleet from returning to a recovering store all at once.
    return std::min(doubled, longest) * std::uniform_real_distribution(0.5, 1.0)(random_);
  }

  Courier& courier_;
  const DeliveryOptions& delivery_;
  const FollowOptions& options_;
  const Cancel& cancel_;
  unsigned failed_commands_ = 0;
  unsigned backoffs_ = 0;
  bool pulled_ = false;  // At the last try.
  bool has_recalled_ = false;
  std::string last_reported_;
  std::minstd_rand random_{std::random_device()()};
};

}  // namespace

Delivery deliver(const Stream& stream, const std::filesystem::path& folder,
                 const DeliveryOptions& delivery, const Cancel& cancel) {
  Courier courier(stream, folder, delivery, cancel);
  Delivery delivered;
  courier.supervise([&] {
    courier.pull();
    delivered = courier.hand_over();
  });
  return delivered;
}

void follow(const Stream& stream, const std::filesystem::path& folder,
            const DeliveryOptions& delivery, const FollowOptions& options, const Cancel& cancel) {
  if (!(options.poll > Seconds::zero())) {
    fail(Code::kInvalidArgument, "the poll interval must be above zero");
  }
  Courier courier(stream, folder, delivery, cancel);
  try {
    courier.supervise([&] { Follower(courier, delivery, options, cancel).run(); });
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled) throw;
  }
}

}  // namespace pulse
