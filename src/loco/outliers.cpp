#include "loco/outliers.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace pulse::loco {
namespace {

// Of two middle values it takes the lower, so that half of the moves cannot raise it.
double lower_median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[(values.size() - 1) / 2];
}

}  // namespace

MoveLimit limit_moves(std::span<const double> moves, double usual, uint64_t weights) {
  constexpr double kTimesTheMedian = 16;
  // In a first round of two, the smaller move may be the odd one, as after rewards that were equal.
  constexpr double kTimesTheOther = 256;
  // The root mean square of a move that RL's learning rates can give. Without this bound, replicas
  // that have had no reward, and move only by weight decay, would shut out those that learn.
  constexpr double kAlwaysAllowed = 1e-4;

  std::vector<double> sizes;
  std::copy_if(moves.begin(), moves.end(), std::back_inserter(sizes),
               [](double move) { return move > 0; });
  if (sizes.empty()) return {INFINITY, usual};
  std::vector<double> evidence = sizes;
  if (usual > 0) evidence.push_back(usual);
  const double times = usual > 0 || sizes.size() > 2 ? kTimesTheMedian : kTimesTheOther;
  const double most = std::max(times * std::max(usual, lower_median(evidence)),
                               kAlwaysAllowed * std::sqrt(static_cast<double>(weights)));
  // The usual move never falls, since sites can be at different points of a decaying learning rate.
  // If most moves are too large, as after a rise in that rate, the limit doubles with each round.
  const double median = lower_median(sizes);
  return {most, median <= most ? std::max(usual, median) : 2 * most / kTimesTheMedian};
}

}  // namespace pulse::loco
