#include <algorithm>

#include "parser.h"
#include "signals.h"

namespace pulse::cli {
namespace {

constexpr int kSuccess = 0;
constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

void dispatch(const std::vector<std::string>& words, Console& console) {
  const Cancel cancel = cancel_on_signals();
  std::vector<std::unique_ptr<Command>> commands;
  for (const auto make :
       {make_diff, make_apply, make_info, make_publish, make_pull, make_log, make_verify, make_gc,
        make_pin, make_unpin, make_keygen, make_doctor, make_analyze, make_plan, make_bench}) {
    commands.push_back(make());
  }
  const Invocation invocation = parse(words, commands);
  if (invocation.command == nullptr) return console.print_trusted(invocation.answer);
  console.set_style({.json = invocation.json, .quiet = invocation.quiet});
  invocation.command->run(console, {invocation.threads, cancel, console.observer()});
}

int run_program(const std::vector<std::string>& words) {
  Console console;
  // So that a command line which does not parse is refused in JSON too.
  console.set_style({.json = std::count(words.begin(), words.end(), "--json") > 0});
  try {
    dispatch(words, console);
    return kSuccess;
  } catch (const Console::ReaderLeft&) {
    return kFailure;
  } catch (const Error& error) {
    console.error(error.code(), error.code() == Code::kCancelled ? "interrupted" : error.what());
    return error.code() == Code::kInvalidArgument ? kWrongUsage : kFailure;
  } catch (const std::bad_alloc&) {
    console.error(Code::kIo, "out of memory");
  } catch (const std::exception& error) {
    console.error(Code::kIo, error.what());
  }
  return kFailure;
}

}  // namespace
}  // namespace pulse::cli

int main(int argc, char** argv) {
  return pulse::cli::run_program({argv + std::min(argc, 1), argv + argc});
}
