#include "parser.h"

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "pulse/version.h"

namespace pulse::cli {
namespace {

using Kind = Parameter::Kind;

constexpr uint64_t kMostThreads = 1024;

class HelpFormatter : public CLI::Formatter {
 public:
  HelpFormatter() {
    column_width(28);
    label("Positionals", "Arguments");
    label("SUBCOMMAND", "COMMAND");
  }

  std::string make_option_opts(const CLI::Option* option) const override {
    const std::string placeholder = option->get_type_name();
    return placeholder.empty() ? "" : " " + placeholder;
  }
};

void set_value(const Parameter& parameter, const std::string& value) {
  try {
    // An unset shell variable must not turn off --trust or --key, or stand for the current folder.
    if (value.empty()) wrong_usage("the value is empty");
    parameter.set(value);
  } catch (const Error& error) {
    const std::string name = parameter.names.substr(parameter.names.rfind(',') + 1);
    wrong_usage(fmt::format("{}: {}", name, error.what()));
  }
}

void declare(CLI::App& app, const Parameter& parameter) {
  if (parameter.kind == Kind::kFlag) {
    app.add_flag_callback(
        parameter.names, [set = parameter.set] { set(""); }, parameter.help);
    return;
  }
  const auto set_all = [parameter](const CLI::results_t& values) {
    for (const std::string& value : values) set_value(parameter, value);
    return true;
  };
  CLI::Option* option = app.add_option(parameter.names, set_all, parameter.help);
  option->type_name(parameter.placeholder);
  option->required(parameter.kind == Kind::kOperand || parameter.kind == Kind::kOperands ||
                   parameter.kind == Kind::kRequired);
  if (parameter.kind == Kind::kOperands || parameter.kind == Kind::kAnyOperands)
    option->expected(1, -1)->allow_extra_args();
  if (parameter.kind == Kind::kRepeated) option->take_all();
}

void declare(CLI::App& app, const Usage& usage, Invocation& invocation) {
  for (const Parameter& parameter : usage.parameters) declare(app, parameter);
  if (usage.computes) {
    declare(app, option("--threads", "N", "Threads to use (default: one a core, up to 16)",
                        number_into(invocation.threads, 0, kMostThreads)));
  }
  declare(app, flag("--json", "Print results and messages as JSON lines", invocation.json));
  declare(app, flag("-q,--quiet", "Print no notes and no progress", invocation.quiet));
}

// CLI11 looks for missing arguments first, but a misspelt one is the likelier cause.
[[noreturn]] void explain(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<CLI::App*> chosen = app.get_subcommands();
  const std::vector<std::string> unknown = app.remaining(true);
  const std::string help = chosen.empty() ? "pulse" : "pulse " + chosen[0]->get_name();
  std::string cause = error.what();
  if (!unknown.empty()) {
    const char* kind = chosen.empty() ? "unknown command" : "unexpected argument";
    cause =
        fmt::format("{} '{}'", unknown[0].starts_with('-') ? "unknown option" : kind, unknown[0]);
  }
  wrong_usage(fmt::format("{}; see `{} --help`", cause, help));
}

}  // namespace

Invocation parse(std::vector<std::string> words,
                 const std::vector<std::unique_ptr<Command>>& commands) {
  Invocation invocation;
  CLI::App app("Lossless sparse weight sync: send a model's changes, get it back bit for bit.",
               "pulse");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", fmt::format("pulse {} ({})", version(), simd_target()),
                       "Print the version and the instruction set in use");
  app.add_flag_callback("--json", [&] { invocation.json = true; })->group("");
  app.require_subcommand(0, 1);
  for (const std::unique_ptr<Command>& command : commands) {
    const Usage usage = command->usage();
    CLI::App* subcommand = app.add_subcommand(usage.name, usage.summary)->group("Commands");
    subcommand->callback([&] { invocation.command = command.get(); });
    declare(*subcommand, usage, invocation);
  }

  if (!words.empty() && words[0] == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  std::reverse(words.begin(), words.end());  // As CLI11 wants them.
  try {
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return {.answer = app.help()};
  } catch (const CLI::CallForVersion& answer) {
    return {.answer = fmt::format("{}\n", answer.what())};
  } catch (const CLI::ParseError& error) {
    explain(app, error);
  }
  if (invocation.command == nullptr) wrong_usage("no command was given; see `pulse --help`");
  return invocation;
}

}  // namespace pulse::cli
