#pragma once

#include "command.h"

namespace pulse::cli {

struct Invocation {
  Command* command = nullptr;  // Null if help or the version was asked for.
  std::string answer;          // That help or version.
  bool json = false;
  bool quiet = false;
  unsigned threads = 0;
};

// Picks the command and gives it its arguments. Throws kInvalidArgument for wrong usage.
Invocation parse(std::vector<std::string> words,
                 const std::vector<std::unique_ptr<Command>>& commands);

}  // namespace pulse::cli
