#pragma once

#include <vector>

#include "pulse/cancel.h"
#include "pulse/observer.h"

namespace pulse::cli {

// Bars for the phases under way, side by side on the last line of a terminal. Each call returns the
// text to write to it, often none.
class ProgressLine {
 public:
  std::string update(const Progress& progress, size_t columns);
  // Also forgets the phases, which may have been given up.
  std::string erase();

 private:
  using Clock = std::chrono::steady_clock;

  struct Phase {
    std::string name;
    uint64_t done = 0;
    uint64_t total = 0;
    uint64_t done_at_start = 0;
    Clock::time_point start;
  };

  static std::string draw(const Phase& phase, Clock::time_point now, size_t columns);

  std::vector<Phase> phases_;
  Clock::time_point drawn_;
  bool visible_ = false;
};

}  // namespace pulse::cli
