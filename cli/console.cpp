#include "console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <system_error>
#include <utility>

namespace pulse::cli {
namespace {

// A failure here has nowhere to be reported.
void write_to_stderr(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

bool can_draw_on(int descriptor) {
  const char* terminal = std::getenv("TERM");
  return isatty(descriptor) == 1 && (terminal == nullptr || std::string_view(terminal) != "dumb");
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Console::~Console() { write_to_stderr(progress_.erase()); }

void Console::result(const Json& json, const std::vector<std::string>& lines) {
  if (style_.json) return print_trusted(json_line(json));
  std::string text;
  for (const std::string& line : lines) {
    text += printable(std::string_view(line).substr(0, line.find_last_not_of(' ') + 1)) + "\n";
  }
  print_trusted(text);
}

void Console::start_screen() {
  if (style_.json) return;
  if (can_draw_on(STDOUT_FILENO)) return print_trusted("\x1b[H\x1b[J");
  if (std::exchange(has_screen_, true)) print_trusted("\n");
}

void Console::print_trusted(const std::string& text) {
  const std::lock_guard lock(mutex_);
  write_to_stderr(progress_.erase());
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) {
    return;
  }
  if (errno == EPIPE) throw OutputClosed();
  throw Error(Code::kIo,
              "cannot write to standard output: " + std::generic_category().message(errno));
}

void Console::error(Code code, const std::string& message) {
  print_message("error", message, code);
}

Observer Console::observer() {
  Observer observer;
  observer.on_warning = [this](const std::string& message) { print_message("warning", message); };
  if (style_.quiet) return observer;
  observer.on_note = [this](const std::string& message) { print_message("note", message); };
  if (!can_draw_on(STDERR_FILENO)) return observer;
  observer.on_progress = [this](const Progress& progress) {
    const std::lock_guard lock(mutex_);
    write_to_stderr(progress_.update(progress, terminal_columns()));
  };
  return observer;
}

void Console::print_message(std::string_view level, const std::string& message,
                            std::optional<Code> code) {
  Json json = {{"level", level}};
  if (code) json["code"] = code_name(*code);
  json["message"] = message;
  const std::string line =
      style_.json ? json_line(json) : fmt::format("pulse: {}: {}\n", level, printable(message));
  const std::lock_guard lock(mutex_);
  write_to_stderr(progress_.erase() + line);
}

}  // namespace pulse::cli
