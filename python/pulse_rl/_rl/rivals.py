"""Replays rollouts that passed under a rival model, and has each vote for the nearer of the two."""

from collections.abc import Sequence

import numpy as np

from pulse_rl._rl.decoding import Tokens
from pulse_rl._rl.proof import Claim, Errors, Passed, measure
from pulse_rl._rl.replay import Values, replay
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.votes import LEAST_TOKENS, Vote

PREVIOUS_VERSION = "the previous version"
OLDEST_VERSION = "the oldest open version"
# By the weights that share a scale: a whole row, or 32 as in GGUF's Q8_0.
ROUNDINGS = {"8-bit rows": None, "8-bit blocks of 32": 32}

_NATS_UNTIL_NEW = 15
_MARGIN = 0.01


def may_vote(passed: Passed) -> bool:
    return len(passed.logprobs) - _first_new(passed.logprobs) >= LEAST_TOKENS


def votes_under(
    rival: str, sampler: Sampler, prompt: Tokens, voters: Sequence[tuple[Claim, Passed]]
) -> list[Vote]:
    """`sampler` runs the rival for now. Each of `voters` must be one that `may_vote`."""
    voters = sorted(voters, key=lambda pair: len(pair[0].tokens))
    responses = [claim.tokens for claim, _ in voters]
    replays = replay(sampler.model, prompt, responses, sampler.settings.temperature)
    return [
        vote(rival, passed, measure(claim, replayed))
        for (claim, passed), replayed in zip(voters, replays, strict=True)
    ]


def vote(rival: str, passed: Passed, under_rival: Errors) -> Vote:
    first = _first_new(passed.logprobs)
    pairs = zip(passed.errors, under_rival, strict=True)
    return Vote(rival, *(_side(own[first:].sum(), other[first:].sum()) for own, other in pairs))


def _first_new(logprobs: Values) -> int:
    """The first token whose context is too unlikely to have come up before.

    A context that recurs has the same drift each time, so by luck it could always favour a rival.
    """
    return int(np.searchsorted(-np.cumsum(logprobs), _NATS_UNTIL_NEW)) + 1


def _side(claimed: float, rival: float) -> int:
    """Without a margin, a machine's slight bias would decide every vote on a very close rival."""
    if rival == claimed:
        return 0
    return 1 if rival < (1 - _MARGIN) * claimed else -1
