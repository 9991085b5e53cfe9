#include <algorithm>

#include "command.h"
#include "completion.h"
#include "pulse/version.h"
#include "signals.h"

namespace pulse::cli {
namespace {

constexpr int kSuccess = 0;
constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

void declare_program(CLI::App& program, Console::Style& style) {
  program.formatter(help_formatter());
  program.group("Commands");  // The heading in the help, which subcommands inherit.
  program.require_subcommand(0, 1);
  program.set_help_flag("-h,--help", "Print this help");
  program.set_version_flag("--version", fmt::format("pulse {} ({})", version(), simd_target()),
                           "Print the version and the instruction set in use");
  program.add_flag("--json", style.json)->group("");  // Accepted before the command too.
  program.footer(examples({
      {"On the trainer, after each step", "pulse publish run/checkpoint-2 s3://my-bucket/run"},
      {"On each worker, keep a folder at the newest version",
       "pulse pull s3://my-bucket/run model --follow"},
      {"Find out whether PULSE will help a run", "pulse analyze run"},
      {"See a command's options and examples", "pulse pull --help"},
  }));
}

void declare_common_options(CLI::App& app, Console::Style& style) {
  // An unset shell variable must not turn off --trust or --key, or stand for the current folder.
  const CLI::Validator not_empty(
      [](const std::string& value) { return value.empty() ? "the value is empty" : ""; }, "");
  for (CLI::Option* option : app.get_options()) {
    if (!placeholder_of(*option).empty())
      option->transform(not_empty);  // Runs before other checks.
  }
  app.add_flag("--json", style.json, "Print results and messages as JSON lines");
  app.add_flag("-q,--quiet", style.quiet, "Print no notes and no progress");
}

void declare_completion(CLI::App& program, std::string& shell) {
  CLI::App& app = *program.add_subcommand("completion", "Print a script that completes with Tab");
  app.add_option("SHELL", shell, "bash or zsh")->required()->check(CLI::IsMember({"bash", "zsh"}));
  app.footer(examples({
      {"In ~/.bashrc", "source <(pulse completion bash)"},
      {"In ~/.zshrc, after compinit", "source <(pulse completion zsh)"},
  }));
}

// Returns the help or the version, if that is what was asked for.
std::optional<std::string> parse(CLI::App& program, std::vector<std::string> words) {
  if (!words.empty() && words[0] == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  std::reverse(words.begin(), words.end());  // As CLI11 wants them.
  try {
    program.parse(words);
  } catch (const CLI::CallForVersion& answer) {
    return fmt::format("{}\n", answer.what());
  } catch (const CLI::CallForHelp& answer) {
    if (program.remaining_size() == 0) return program.help();
    wrong_usage(explain_parse_error(program, answer.what()));
  } catch (const CLI::ParseError& error) {
    wrong_usage(explain_parse_error(program, error.what()));
  }
  if (program.get_subcommands().empty()) wrong_usage("no command was given; see `pulse --help`");
  return std::nullopt;
}

void dispatch(const std::vector<std::string>& words, Console& console) {
  const Cancel cancel = cancel_on_signals();
  CLI::App program("Lossless sparse weight sync: send a model's changes, get it back bit for bit.",
                   "pulse");
  Console::Style style;
  declare_program(program, style);
  std::map<const CLI::App*, std::unique_ptr<Command>> commands;
  for (const auto make :
       {make_diff, make_apply, make_info, make_publish, make_pull, make_copy, make_status, make_log,
        make_verify, make_gc, make_pin, make_unpin, make_revert, make_detach, make_keygen,
        make_doctor, make_analyze, make_plan, make_bench}) {
    std::unique_ptr<Command> command = make();
    CLI::App& app = command->declare(program);
    declare_common_options(app, style);
    commands[&app] = std::move(command);
  }
  std::string shell;
  declare_completion(program, shell);

  if (const auto answer = parse(program, words)) return console.print_trusted(*answer);
  if (shell == "bash") return console.print_trusted(bash_completion(program));
  if (shell == "zsh") return console.print_trusted(zsh_completion(program));
  console.set_style(style);
  const CLI::App* chosen = program.get_subcommands()[0];
  commands.at(chosen)->run(console, {threads_given(*chosen), cancel, console.observer()});
}

int run_program(const std::vector<std::string>& words) {
  Console console;
  // So that a command line which does not parse is refused in JSON too.
  console.set_style({.json = std::count(words.begin(), words.end(), "--json") > 0});
  try {
    dispatch(words, console);
    return kSuccess;
  } catch (const Console::OutputClosed&) {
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
