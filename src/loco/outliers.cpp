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

MoveLimit limit_moves(std::span<const double> moves, double usual) {
  constexpr double kTimesTheMedian = 16;
  // In a first round of two, the smaller move may be the odd one, as after rewards that were equal.
  constexpr double kTimesTheOther = 256;

  std::vector<double> sizes;
  std::copy_if(moves.begin(), moves.end(), std::back_inserter(sizes),
               [](double move) { return move > 0; });
  if (sizes.empty()) return {INFINITY, usual};
  std::vector<double> evidence = sizes;
  if (usual > 0) evidence.push_back(usual);
  const double most =
      lower_median(evidence) * (usual > 0 || sizes.size() > 2 ? kTimesTheMedian : kTimesTheOther);
  // If moves stay larger, as after a rise in the learning rate, the limit follows them.
  return {most, std::min(lower_median(sizes), most)};
}

}  // namespace pulse::loco
