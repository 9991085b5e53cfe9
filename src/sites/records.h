#pragma once

#include <functional>
#include <map>

#include "base/bytes.h"
#include "pulse/keys.h"

// The signed records of a run. docs/reference/loco-formats.md has their fields.
namespace pulse::sites {

// One object for each segment of the model.
using Parts = std::vector<Bytes>;

// Names and verifies some Parts. It is empty if there are none.
struct Payload {
  uint64_t bytes = 0;
  std::string sha256;

  static Payload of(const Parts& parts);
  [[nodiscard]] bool empty() const { return sha256.empty(); }
  bool operator==(const Payload&) const = default;
};

// What a site sends for a round.
struct Message {
  std::string run;
  uint64_t round = 0;
  std::string base;        // The site's LocoReplica::shared_checksum.
  bool flush = false;      // It is the site's last.
  double move = 0;         // The norm of the largest local move that is in it.
  std::string divergence;  // Why it has no payload.
  Payload payload;
};

enum class Verdict : uint8_t {
  kAbsent,
  kMerged,
  kUnusable,  // Its sender keeps the move.
  kDiverged,  // Its sender starts again from the shared weights.
};

// A key that a round's closer trusts. Only these may close the next round.
struct Member {
  std::string key;
  bool expected = false;  // The next round waits for it.
  Verdict verdict = Verdict::kAbsent;
  std::string message;  // Its id.
  std::string reason;   // For a verdict against it.
  bool left = false;    // Its last message, to this round or an earlier one, was a flush.
};

// What is fixed when a run begins.
struct Charter {
  std::map<std::string, std::string> terms;  // What all sites must agree on.
  std::string start;                         // The first shared checksum.
};

// How a round ended. Round 0 begins the run.
struct Result {
  std::string run;
  uint64_t round = 0;
  std::string parent;  // The id of the last result.
  std::string base;
  bool flush = false;
  Payload mean;
  std::vector<Member> sites;
  double usual_move = 0;
  uint64_t backlog = 0;  // The bytes of the means since an anchor was last due.
  bool anchor = false;   // Its closer writes one.
  Charter charter;       // Only in round 0.

  [[nodiscard]] const Member* find(std::string_view key) const;
  // Whether the next round expects nobody, and so waits for those who say that they are coming.
  [[nodiscard]] bool takes_announcements() const;
};

// Theta and the momentum after a round, from which a site can join.
struct Anchor {
  std::string result;  // That round's whole record.
  std::string shared;  // The shared checksum after it.
  Payload state;
  Charter charter;
};

template <typename Fields>
struct Signed : Fields {
  Bytes record;
  std::string signer;  // In hex.
  std::string id;      // A short hash of the record.
};

template <typename Fields>
Signed<Fields> sign(Fields fields, const SigningKey& key);

// Empty unless the record is whole and has a good signature by a key that `accepts` takes. Throws
// kUnsupported for a newer format. Gives nothing for a record of another kind.
template <typename Fields>
std::optional<Signed<Fields>> verify(ByteView record,
                                     const std::function<bool(const std::string&)>& accepts);

// For a record that this site has already verified, or that a verified one holds. Throws kCorrupt.
template <typename Fields>
Signed<Fields> reopen(ByteView record);

}  // namespace pulse::sites
