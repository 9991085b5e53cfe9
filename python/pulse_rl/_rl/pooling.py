"""Pools a worker's errors over many rollouts, to find a cheat that no single rollout shows.

Whole groups are gathered into blocks. For each check, a block whose errors are above the pooled
tolerance adds points, and any other takes one away. If at most a tenth of honest blocks are above
it, 1.66 ** points grows by no more than it shrinks, on average. An honest worker then sends over a
million blocks for each time that one of the three checks reaches the limit.
"""

import math
from dataclasses import dataclass, field

from pulse_rl._rl.tolerances import MEASURES, Tolerances

BLOCK_TOKENS = 1024
POINTS_FOR_A_HIGH_BLOCK = 3
MOST_POINTS = 30


@dataclass(frozen=True)
class Drift:
    """The sum of the squared errors of some tokens, by each check."""

    tokens: int = 0
    proof: float = 0.0
    logprobs: float = 0.0
    draws: float = 0.0

    def __add__(self, other: "Drift") -> "Drift":
        sums = (getattr(self, check) + getattr(other, check) for check in MEASURES)
        return Drift(self.tokens + other.tokens, *sums)

    def root_mean_square(self, check: str) -> float:
        return math.sqrt(max(getattr(self, check), 0) / self.tokens)


@dataclass
class Evidence:
    """Against one worker."""

    pending: Drift = Drift()  # Less than a block.
    points: dict[str, int] = field(default_factory=dict)

    def add(self, group: Drift, tolerances: Tolerances, temperature: float) -> str:
        """Returns why the worker must be suspended, if it must."""
        self.pending += group
        if self.pending.tokens < BLOCK_TOKENS:
            return ""
        block, self.pending, why = self.pending, Drift(), ""
        for check in MEASURES:
            error = block.root_mean_square(check)
            limit = tolerances.at(temperature, check, "pooled")
            change = POINTS_FOR_A_HIGH_BLOCK if error > limit else -1
            self.points[check] = max(self.points.get(check, 0) + change, 0)
            if self.points[check] >= MOST_POINTS:
                why = why or (
                    f"its pooled {check} errors kept exceeding tolerances.{check}_pooled, last "
                    f"with {error:.3g} against {limit:.3g}"
                )
        return why
