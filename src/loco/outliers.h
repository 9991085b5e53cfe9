#pragma once

#include <cstdint>
#include <span>

namespace pulse::loco {

// Which of a round's moves are too large to be those of a healthy trainer.
struct MoveLimit {
  double most = 0;   // A larger move is left out. May be infinite.
  double usual = 0;  // For the next round.
};

// `moves` are Euclidean norms over `weights` weights, and `usual` is from the last round, or 0.
// Moves of 0 have no say.
MoveLimit limit_moves(std::span<const double> moves, double usual, uint64_t weights);

}  // namespace pulse::loco
