"""What several validators' verdicts on one upload come to. It does no I/O."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pulse_rl._rl.pooling import Drift
from pulse_rl._rl.proof import Tolerances, logprobs_agree
from pulse_rl._rl.roles.verdicts import GroupRewards, Verdict
from pulse_rl._rl.roles.windows import Rules
from pulse_rl._rl.rollouts import Rollout
from pulse_rl._rl.tolerances import MEASURES

_REWARD_ROUNDING = 1e-6


class Accepted(NamedTuple):
    """A group as one validator accepted it, with that validator's log-probabilities."""

    rewards: GroupRewards
    rollouts: tuple[Rollout, ...]


class Decision(NamedTuple):
    verdict: Verdict  # It accepts what they all accept alike.
    groups: Mapping[int, Accepted]
    failed: bool  # Whether each of them rejected the whole upload.

    def refused(self, reason: str, detail: str) -> "Decision":
        total = self.verdict.accepted + self.verdict.rejected
        verdict = replace(
            self.verdict, accepted=0, rejected=total, reason=reason, detail=detail, groups=()
        )
        return Decision(verdict, {}, self.failed)


def decide(
    verdicts: Sequence[Verdict],
    accepted: Sequence[Mapping[int, Accepted]],
    rules: Rules,
    tolerances: Tolerances,
) -> Decision:
    """`accepted` has the groups of some of the verdicts, unless one of them rejects everything."""
    strictest = min(verdicts, key=lambda verdict: verdict.accepted)
    decision = Decision(strictest, {}, not any(verdict.accepted for verdict in verdicts))
    if not strictest.accepted:
        return decision
    if len({verdict.sha256 for verdict in verdicts}) > 1:
        return decision.refused("disagreement", "the validators read different uploads")
    reason, detail, groups = strictest.reason, strictest.detail, {}
    by_all = set.intersection(*({one.group for one in v.groups} for v in verdicts))
    for group in sorted(by_all):
        versions = [own[group] for own in accepted]
        if difference := _difference(versions, tolerances, rules.temperature):
            reason, detail = "disagreement", f"group {group}: the validators' {difference} differ"
        else:
            groups[group] = _merged(versions)
    verdict = replace(
        strictest,
        accepted=len(groups) * rules.rollouts,
        rejected=(rules.groups - len(groups)) * rules.rollouts,
        reason=reason,
        detail=detail,
        groups=tuple(one.rewards for one in groups.values()),
    )
    return Decision(verdict, groups, failed=False)


def _difference(versions: Sequence[Accepted], tolerances: Tolerances, temperature: float) -> str:
    for first, second in itertools.combinations(versions, 2):
        for a, b in zip(first.rewards.rewards, second.rewards.rewards, strict=True):
            if not math.isclose(a, b, rel_tol=_REWARD_ROUNDING, abs_tol=_REWARD_ROUNDING):
                return "rewards"
        for one, other in zip(first.rollouts, second.rollouts, strict=True):
            if not logprobs_agree(one.logprobs, other.logprobs, tolerances, temperature):
                return "log-probabilities"
    return ""


def _merged(versions: Sequence[Accepted]) -> Accepted:
    rollouts = tuple(
        Rollout(same[0].tokens, tuple(np.median([one.logprobs for one in same], axis=0).tolist()))
        for same in zip(*(version.rollouts for version in versions), strict=True)
    )
    # The least, so that no validator can have a worker suspended by itself.
    least = (min(getattr(one.rewards.drift, check) for one in versions) for check in MEASURES)
    drift = Drift(sum(len(rollout.tokens) for rollout in rollouts), *least)
    return Accepted(replace(versions[0].rewards, drift=drift), rollouts)
