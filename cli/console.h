#pragma once

#include <mutex>

#include "json.h"
#include "progress_line.h"
#include "pulse/error.h"
#include "text.h"

namespace pulse::cli {

// All that the program prints: results on standard output, the rest on standard error. Every line
// is made printable here, so callers may pass text from files and streams. Any thread may call.
class Console {
 public:
  struct Style {
    bool json = false;
    bool quiet = false;
  };
  // Thrown when standard output is a pipe that was closed, as by `head`.
  struct OutputClosed : std::exception {};

  Console() = default;
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void set_style(Style style) { style_ = style; }

  // Prints `json` under --json, and otherwise `lines`.
  void result(const Json& json, const std::vector<std::string>& lines);
  // Parts the results that follow from earlier ones. On a terminal they take those ones' place.
  void start_screen();
  // Escapes nothing, so it is only for the program's own text.
  void print_trusted(const std::string& text);

  void error(Code code, const std::string& message);
  // Prints notes, warnings and progress. It must not outlive the console.
  Observer observer();

 private:
  void print_message(std::string_view level, const std::string& message,
                     std::optional<Code> code = {});

  Style style_;
  bool has_screen_ = false;
  std::mutex mutex_;
  ProgressLine progress_;
};

}  // namespace pulse::cli
