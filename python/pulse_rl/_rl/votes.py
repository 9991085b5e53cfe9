"""Pools a worker's votes, to find one whose rollouts lie nearer to a rival than to the model.

A rival is a model that a cheat might use. By each check, a rollout votes for the one under which
its errors are smaller. Drift is as likely to favour either, however large it is, so an honest vote
is for the rival at most half the time. 1.618 ** points then grows by no more than it shrinks, on
average, and a count takes over 100,000 votes to reach the limit. Nothing here imports PyTorch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pulse_rl._rl.tolerances import MEASURES

LEAST_TOKENS = 32  # In a rollout that votes. With three checks, that makes a million tokens.
POINTS_LOST_FOR_THE_MODEL = 2
MOST_RIVAL_POINTS = 24


@dataclass(frozen=True)
class Vote:
    """One rollout's, by each check: 1 for the rival, -1 for the claimed model, or 0 if equal."""

    rival: str
    proof: int
    logprobs: int
    draws: int


@dataclass
class Tally:
    """One worker's points, by witness, rival and check.

    Validators sample different groups, so their votes cannot be checked against each other. Where
    several must agree, each is a witness of its own. Otherwise they are one witness together.
    """

    points: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)

    def add(self, by_validator: Mapping[str, Sequence[Vote]], agreement: int) -> str:
        """Returns why the worker must be suspended, if it must."""
        for validator, votes in by_validator.items():
            for vote in votes:
                witness = self.points.setdefault(validator if agreement > 1 else "all", {})
                own = witness.setdefault(vote.rival, {})
                for check in MEASURES:
                    side = getattr(vote, check)
                    change = (side > 0) - POINTS_LOST_FOR_THE_MODEL * (side < 0)
                    own[check] = max(own.get(check, 0) + change, 0)
        for rival, points in self.by_rival(agreement).items():
            if points >= MOST_RIVAL_POINTS:
                return f"its rollouts kept lying nearer to {rival} than to the assigned weights"
        return ""

    def by_rival(self, agreement: int = 1) -> dict[str, int]:
        """The most points that `agreement` witnesses have all given, each by any check."""
        given: dict[str, list[int]] = {}
        for witness in self.points.values():
            for rival, own in witness.items():
                given.setdefault(rival, []).append(max(own.values()))
        return {
            rival: sorted(points)[-agreement]
            for rival, points in given.items()
            if len(points) >= agreement
        }
