#pragma once

#include "publish/commit_log.h"

// Decides what a publisher does next. These functions take plain values and do no I/O, so tests
// check them as a table.
namespace pulse {

// Where the weights of the newest version are, for the next patch to build on.
enum class Base : uint8_t {
  kUnknown,   // The stream has not been read, or not since a version failed.
  kOpening,   // It is being read.
  kInStream,  // They can be rebuilt from the stream, if the mirrors lack them.
  kInMirror,  // Only the mirrors can give them. If those lack them, the next version is full.
};

// What a call does when the store holds it up.
enum class WhenBehind : uint8_t { kWait, kSkipInOutage, kSkip };

// Whether the ranks' mirrors hold the newest version, from best to worst.
enum class Mirrors : uint8_t { kHoldIt, kHoldOtherShards, kLackIt };

// All that the leading rank knows when a version is about to begin.
struct Situation {
  Base base = Base::kUnknown;
  Mirrors mirrors = Mirrors::kLackIt;
  bool can_patch = false;    // The stream has a version, and no full one was asked for.
  bool can_restore = false;  // Every rank has named its shards.
  bool preparing = false;    // The stream is being opened, or some rank's mirror restored.
  bool has_failure = false;  // A version that was being uploaded or committed has failed.
  bool queue_is_full = false;
  bool anchor_blocks = false;  // This version must have an anchor, and the last is still uploading.
  WhenBehind when_behind = WhenBehind::kWait;
  Seconds unanswered_for{};  // The longest that any rank's request has gone without an answer.
};

enum class Action : uint8_t {
  // These three end `begin`.
  kSkip,
  kPatch,
  kFull,
  // After each of these, the ranks decide again. Each wait is short, so that no rank blocks in a
  // collective call for the length of an outage.
  kForgetFailed,
  kOpen,
  kRestore,
  kAwaitPreparation,
  kAwaitCommit,
  kAwaitAnchor,
};

Action next_action(const Situation& now);

// What the leader tells every rank.
struct Plan {
  Action action = Action::kSkip;
  uint64_t waiting = 0;          // How many versions are not committed yet.
  std::optional<Error> failure;  // With kForgetFailed, for every rank to throw.
  // The rest describe the next version.
  bool anchor = false;
  // The ranks did not name their shards, and could have rebuilt them from the stream if they had.
  bool wants_shards = false;
  std::string stream;
  std::string writer;
  std::string folder;
  uint64_t version = 0;
  uint64_t step = 0;
  State base;
  std::optional<BaseModel> base_model;  // Set if the version's full copy or anchor may build on it.

  [[nodiscard]] Bytes encode() const;
  static Plan decode(ByteView bytes);
};

enum class AnchorNeed : uint8_t {
  kNone,
  kWhenFree,  // An anchor is due, but can be put off while the last one is uploading.
  kNow,       // The user asked for an anchor at this version.
};

// Whether the version after `newest` gets an anchor. `newest` may not be committed yet.
AnchorNeed anchor_need(const Manifest& newest, const CommitLog::View& log, uint64_t anchor_every,
                       bool asked);

// Throws kInvalidArgument.
void check_options(const PublisherOptions& options);
void check_options(const VersionOptions& version);

}  // namespace pulse
