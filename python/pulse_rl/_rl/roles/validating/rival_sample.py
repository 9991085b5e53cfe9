"""Chooses the groups that a validator replays under a rival model, and the rival for each."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from pulse_rl._rl.decoding import Tokens
from pulse_rl._rl.proof import Claim, Passed
from pulse_rl._rl.rivals import OLDEST_VERSION, PREVIOUS_VERSION, ROUNDINGS, may_vote, votes_under
from pulse_rl._rl.roles.policy_copy import PolicyCopy
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.rounding import running_rounded
from pulse_rl._rl.votes import Vote

# Nothing that a worker knows may decide the sample, or it would cheat only in the other groups.
_chance = random.SystemRandom()


def sampled_votes(
    share: float,
    current_copy: Callable[[], PolicyCopy],
    sampler: Sampler,
    prompt: Tokens,
    group: Sequence[tuple[Claim, Passed]],
) -> list[Vote]:
    """`sampler` runs the weights of `current_copy()`, which end as they began."""
    voters = [pair for pair in group if may_vote(pair[1])]
    if not voters or _chance.random() >= share:
        return []
    name, running = _chance.choice(list(_rivals(current_copy()).items()))
    with running():
        return votes_under(name, sampler, prompt, voters)


def _rivals(copy: PolicyCopy) -> dict[str, Callable[[], AbstractContextManager[None]]]:
    rivals: dict[str, Callable[[], AbstractContextManager[None]]] = {
        name: partial(running_rounded, copy.policy.working, per_scale)
        for name, per_scale in ROUNDINGS.items()
    }
    earlier = copy.earlier_versions()
    if earlier:
        rivals[PREVIOUS_VERSION] = partial(copy.back_at, earlier[-1])
    if len(earlier) > 1:
        rivals[OLDEST_VERSION] = partial(copy.back_at, earlier[0])
    return rivals
