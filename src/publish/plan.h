#pragma once

#include "publish/ledger.h"

namespace pulse {

// What the leader tells every rank at the start of a version.
struct Plan {
  enum class Action : uint8_t {
    kSkip,
    kPatch,
    kFull,
    kRestore,  // Rebuild the mirrors at the version before; then a patch, or failing that full.
  };

  Action action = Action::kSkip;
  bool drained = false;          // The versions that were waiting have failed, and are forgotten.
  std::optional<Error> failure;  // For every rank to throw.
  bool anchor = false;
  std::string stream;
  std::string writer;
  std::string folder;
  uint64_t version = 0;
  uint64_t step = 0;
  State base;

  [[nodiscard]] Bytes encode() const;
  static Plan decode(ByteView bytes);
};

enum class AnchorNeed : uint8_t {
  kNone,
  kWhenFree,  // Unless one is still uploading.
  kNow,       // The user named this version.
};

// Whether the version after `tip` gets an anchor. `tip` may not be committed yet.
AnchorNeed anchor_need(const Manifest& tip, const Ledger::View& ledger, uint64_t anchor_every,
                       bool asked);

// Throws kInvalidArgument.
void check_options(const PublisherOptions& options);
void check_options(const VersionOptions& version);

}  // namespace pulse
