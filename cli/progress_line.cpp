#include "progress_line.h"

#include <algorithm>
#include <utility>

#include "text.h"

namespace pulse::cli {
namespace {

constexpr Seconds kRedrawEvery{0.1};
constexpr size_t kNarrowestBar = 8;
constexpr size_t kWidestBar = 30;
constexpr const char* kEraseLine = "\r\x1b[K";

}  // namespace

std::string ProgressLine::update(const Progress& progress, size_t columns) {
  const Clock::time_point now = Clock::now();
  auto phase = std::find_if(phases_.begin(), phases_.end(),
                            [&](const Phase& known) { return known.name == progress.phase; });
  if (phase == phases_.end()) {
    phase = phases_.insert(phase, {std::string(progress.phase), 0, 0, progress.done, now});
  }
  phase->done = progress.done;
  phase->total = progress.total;
  if (progress.total > 0 && progress.done >= progress.total) phases_.erase(phase);
  if (phases_.empty()) return erase();
  if (now - drawn_ < kRedrawEvery) return "";

  drawn_ = now;
  visible_ = true;
  const size_t room = (columns - 1) / phases_.size();
  std::string line;
  for (const Phase& shown : phases_)
    line += fmt::format("{:{}.{}}", draw(shown, now, room), room, room);
  // The cursor rests at the start, so that an --exec command's output covers the bar.
  return kEraseLine + line + "\r";
}

std::string ProgressLine::erase() {
  phases_.clear();
  return std::exchange(visible_, false) ? kEraseLine : "";
}

std::string ProgressLine::draw(const Phase& phase, Clock::time_point now, size_t columns) {
  const Seconds elapsed = now - phase.start;
  std::string rate;
  if (elapsed > kRedrawEvery && phase.done > phase.done_at_start) {
    const auto bytes = static_cast<double>(phase.done - phase.done_at_start);
    rate = size_text(static_cast<uint64_t>(bytes / elapsed.count())) + "/s";
  }
  if (phase.total == 0) return fmt::format("{} {} {}", phase.name, size_text(phase.done), rate);

  const double share = static_cast<double>(phase.done) / static_cast<double>(phase.total);
  const std::string figures =
      fmt::format("{:2}% of {} {:9} ", static_cast<int>(share * 100), size_text(phase.total), rate);
  const size_t taken = phase.name.size() + figures.size() + 4;
  if (columns < taken + kNarrowestBar) return fmt::format("{} {}", phase.name, figures);
  const size_t width = std::min(columns - taken, kWidestBar);
  const std::string filled(static_cast<size_t>(share * static_cast<double>(width)), '#');
  return fmt::format("{} [{:.<{}}] {}", phase.name, filled, width, figures);
}

}  // namespace pulse::cli
