#pragma once

#include <set>

#include "loco/replica.h"
#include "sites/records.h"

namespace pulse::sites {

// A message as a round's closer has it.
struct Delivery {
  Signed<Message> message;
  Parts parts;
  std::string damage;  // Why its parts could not be had.
};

struct Merged {
  Result result;
  Parts mean;
};

inline LocoContent content_of(const Message& message) {
  return message.flush ? LocoContent::kFlush : LocoContent::kMove;
}
inline LocoContent content_of(const Result& result) {
  return result.flush ? LocoContent::kFlush : LocoContent::kMean;
}

// Throws unless every part is a whole message of that round for this replica.
void check_parts(LocoReplica& replica, uint64_t round, LocoContent content, const Parts& parts);

// Judges the messages of the round after `last`, and takes the mean of the good ones. There is at
// most one from each of `keys`. `base` is the replica's shared checksum. Does no I/O, and changes
// nothing.
Merged merge_round(LocoReplica& replica, const Signed<Result>& last, const std::string& base,
                   const std::set<std::string>& keys, std::span<const Delivery> deliveries,
                   double anchor_backlog);

}  // namespace pulse::sites
