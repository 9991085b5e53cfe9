"""Which rollouts each step trains on. Only the settings and the step's number decide."""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from pulse_rl._rl.rollouts import Rollout, Sampler, ScoredGroup
from pulse_rl._rl.tasks import Score


def sample_batch(sampler: Sampler, seed: int, number: int) -> list[ScoredGroup]:
    """Batches go through the problems in one shuffled order after another."""
    train, size = sampler.task.train, sampler.settings.prompts
    places = range(number * size, (number + 1) * size)
    problems = [train[_order(seed, p // len(train), len(train))[p % len(train)]] for p in places]
    groups = sampler.sample(problems, [f"{seed}/{place}".encode() for place in places])
    return sampler.score(problems, groups)


def to_plain(batch: Sequence[ScoredGroup]) -> list[Any]:
    """For a checkpoint that falls while a batch is still in use."""
    return [
        (g.prompt, [(r.tokens, r.logprobs) for r in g.rollouts], [astuple(s) for s in g.scores])
        for g in batch
    ]


def from_plain(plain: list[Any]) -> list[ScoredGroup]:
    return [
        ScoredGroup(prompt, tuple(Rollout(*r) for r in rollouts), tuple(Score(*s) for s in scores))
        for prompt, rollouts, scores in plain
    ]


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    # A library's shuffle could change between its versions, and so under a resumed run.
    return sorted(
        range(count), key=lambda i: hashlib.sha256(f"{seed}/{epoch}/{i}".encode()).digest()
    )
