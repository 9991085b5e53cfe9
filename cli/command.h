#pragma once

#include "console.h"
#include "parameters.h"

namespace pulse::cli {

struct Usage {
  std::string name;
  std::string summary;
  bool computes = false;  // Whether it takes --threads.
  std::vector<Parameter> parameters;
};

class Command {
 public:
  virtual ~Command() = default;

  // Its setters write into this object.
  virtual Usage usage() = 0;
  // A failure is thrown.
  virtual void run(Console& console, const RunOptions& run) = 0;
};

// One for each file in commands/.
std::unique_ptr<Command> make_analyze();
std::unique_ptr<Command> make_apply();
std::unique_ptr<Command> make_bench();
std::unique_ptr<Command> make_diff();
std::unique_ptr<Command> make_doctor();
std::unique_ptr<Command> make_gc();
std::unique_ptr<Command> make_info();
std::unique_ptr<Command> make_keygen();
std::unique_ptr<Command> make_log();
std::unique_ptr<Command> make_pin();
std::unique_ptr<Command> make_plan();
std::unique_ptr<Command> make_publish();
std::unique_ptr<Command> make_pull();
std::unique_ptr<Command> make_unpin();
std::unique_ptr<Command> make_verify();

}  // namespace pulse::cli
