#pragma once

#include "sites/trusted_keys.h"
#include "stream/access.h"

namespace pulse::sites {

struct SiteOptions {
  StreamAccess access;
  SigningKey key;
  KeySource trust;
  // A site whose terms differ from those that the run began with is refused.
  std::map<std::string, std::string> terms;
  unsigned quorum = 1;    // The fewest sites with which a round closes.
  Seconds deadline{60};   // How long a site that has sent waits for the others, or for a closer.
  Seconds timeout{1800};  // How long it then waits for a quorum, an anchor or the store.
  // An anchor is due after means of this many bytes for each weight, which is twice its size.
  double anchor_backlog = 16;
  Observer observer;
};

}  // namespace pulse::sites
