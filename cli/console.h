#pragma once

#include <mutex>

#include "json_object.h"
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
  struct ReaderLeft : std::exception {};

  Console() = default;
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void set_style(Style style) { style_ = style; }

  // Prints one of the two forms, by the style.
  void result(const JsonObject& json, const std::vector<std::string>& lines);
  void result(const std::string& json_line, const std::vector<std::string>& lines);
  // The program's own text, as it is.
  void print_trusted(const std::string& text);

  void error(Code code, const std::string& message);
  // It must not outlive the console.
  Observer observer();

 private:
  void tell(std::string_view level, const std::string& message, std::optional<Code> code = {});

  Style style_;
  std::mutex mutex_;
  ProgressLine progress_;
};

}  // namespace pulse::cli
