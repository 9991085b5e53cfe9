#pragma once

#include "arguments.h"
#include "console.h"
#include "help.h"

// cli/ is the `pulse` program. It parses arguments, calls the library and prints the results.
//
//   main.cpp             Declares the commands to CLI11, runs one, and sets the exit status
//   commands/            One file for each command
//   arguments.h          The arguments that several commands take
//   help.h, completion.h Help pages, suggestions and shell completion
//   console.h, json.h    All output
//   follow/              What `pull` does around a download: --follow, --exec and --status-file
//   analysis/            The reports of `analyze` and `plan`
namespace pulse::cli {

class Command {
 public:
  virtual ~Command() = default;

  // Adds a subcommand whose arguments are parsed into this object, and returns it.
  virtual CLI::App& declare(CLI::App& program) = 0;
  // Throws if the command fails.
  virtual void run(Console& console, const RunOptions& run) = 0;
};

// One for each file in commands/.
std::unique_ptr<Command> make_analyze();
std::unique_ptr<Command> make_apply();
std::unique_ptr<Command> make_bench();
std::unique_ptr<Command> make_copy();
std::unique_ptr<Command> make_detach();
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
std::unique_ptr<Command> make_revert();
std::unique_ptr<Command> make_status();
std::unique_ptr<Command> make_unpin();
std::unique_ptr<Command> make_verify();

}  // namespace pulse::cli
