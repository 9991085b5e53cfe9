#pragma once

#include "json.h"
#include "pulse/fleet.h"

// What `pulse status` prints.
namespace pulse::cli {

struct LocatedStatus {
  std::string location;
  std::string name;  // Under the prefix that was given. Empty if the stream itself was.
  StreamStatus status;
};

Json json_of(const LocatedStatus& stream);
// All about one stream, and a table of its followers.
std::vector<std::string> status_lines(const LocatedStatus& stream);
// A heading, and then one line for each stream.
std::vector<std::string> streams_table(const std::vector<LocatedStatus>& streams);

}  // namespace pulse::cli
