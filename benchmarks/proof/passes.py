"""The forward passes of workers and validators. Each is made once, and kept on disk."""

import hashlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from pulse_rl import digest
from pulse_rl._draws import misses, pick, races
from pulse_rl._rl.decoding import Tokens
from pulse_rl._rl.policy import Model, Policy, Tokenizer
from pulse_rl._rl.replay import Replay, replay
from pulse_rl._rl.rollouts import Rollout, Sampler
from pulse_rl._rl.rounding import rounded, rounded_layers
from pulse_rl._rl.settings import ModelSettings, SamplingSettings
from pulse_rl._rl.tasks import Problem, Task

T = TypeVar("T")

_WEIGHTS_PER_SCALE = 32


@dataclass(frozen=True)
class Setup:
    """One machine's way to run a model."""

    model: str
    compute: Literal["bf16", "fp32"] = "bf16"
    attention: str = "sdpa"
    threads: int = 1
    batch: int = 64  # Rollouts at once. A validator takes at most one group.
    bits: int | None = None


class OtherModel(Setup):
    """A cheat's model. It never writes its own special tokens, which would be easy to catch."""


@dataclass(frozen=True)
class Rounded(Setup):
    """Weights in one of the 8-bit forms that a validator compares with."""

    per_scale: int | None = None


@dataclass(frozen=True)
class NearTies(Setup):
    """A cheat who takes the draw's runner-up if it lost by at most `within` nats."""

    within: float = 0.0
    most: int = 0  # Times in a response.


@dataclass(frozen=True)
class Assignment:
    """The problems that a worker is given. A list of rollouts holds one group after another."""

    model: str
    task: Task
    problems: Sequence[Problem]
    group_size: int
    keep: Path
    endless: bool = False  # Whether responses go on past a token that would end them.

    def seed(self, group: int) -> bytes:
        return hashlib.sha256(f"{group} {self.problems[group].prompt}".encode()).digest()

    def is_the_model(self, source: str) -> bool:
        ours, theirs = (_load(Setup(name))[0] for name in (self.model, source))
        return digest(ours) == digest(theirs)

    def sampler(self, setup: Setup) -> Sampler:
        model = _load(setup)[0]
        model.set_attn_implementation(setup.attention)
        torch.set_num_threads(setup.threads)
        # A cheat would end its responses as the right model does.
        tokenizer = _tokenizer(self.model)
        model.generation_config.eos_token_id = tokenizer.eos_token_id
        settings = SamplingSettings(rollouts=self.group_size, sampling_batch=setup.batch)
        if isinstance(setup, NearTies):
            return _Choosing(setup, model, tokenizer, self.task, settings)
        return (_Endless if self.endless else Sampler)(model, tokenizer, self.task, settings)

    def sample(self, setup: Setup) -> list[Rollout]:
        def run() -> list[Rollout]:
            seeds = [self.seed(group) for group in range(len(self.problems))]
            groups = self.sampler(setup).sample(self.problems, seeds, keep_hidden=True)
            return [rollout for group in groups for rollout in group.rollouts]

        return self._once("sample", setup, (), run)

    def replay(self, setup: Setup, rollouts: Sequence[Rollout]) -> list[Replay]:
        responses: list[Tokens] = [rollout.tokens for rollout in rollouts]

        def run() -> list[Replay]:
            sampler = self.sampler(setup)
            replays: list[Replay] = []
            for group, problem in enumerate(self.problems):
                prompt = sampler.prompt_tokens(problem)
                own = responses[group * self.group_size : (group + 1) * self.group_size]
                for first in range(0, len(own), setup.batch):
                    replays += replay(sampler.model, prompt, own[first : first + setup.batch], 1)
            return replays

        return self._once("replay", setup, responses, run)

    def _once(self, name: str, setup: Setup, inputs: object, run: Callable[[], T]) -> T:
        work = self.model, self.problems, self.group_size, self.task.max_new_tokens
        identity = hashlib.sha256(repr((work, setup, inputs)).encode()).hexdigest()
        file = self.keep / f"{name}-{identity[:16]}.pt"
        if file.exists():
            kept: T = torch.load(file, weights_only=False)
            return kept
        start = time.process_time()
        result = run()
        torch.save(result, file.with_suffix(".part"))
        file.with_suffix(".part").rename(file)
        print(f"{name} {setup}: {time.process_time() - start:.0f} s", file=sys.stderr, flush=True)
        return result


class _Endless(Sampler):
    def ends_response(self, token: int) -> bool:
        return False


class _Choosing(_Endless):
    def __init__(self, setup: NearTies, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._setup = setup
        self._taken: Counter[bytes] = Counter()

    def _pick(
        self, logits: torch.Tensor, rows: list[int], seeds: list[bytes] | None, position: int
    ) -> list[tuple[int, float]]:
        assert seeds is not None
        picks = super()._pick(logits, rows, seeds, position)
        for i, (row, seed) in enumerate(zip(rows, seeds, strict=True)):
            if self._taken[seed] < self._setup.most:
                chances = logits[row : row + 1].float().softmax(-1)
                second = pick(
                    chances.index_fill(1, torch.tensor(picks[i][0]), 0), [0], [seed], position
                )
                token = int(second)
                lost_by = misses(races(chances, second).numpy(), [token], seed, position)[0]
                if lost_by <= self._setup.within:
                    picks[i] = token, float(chances[0, token].log())
                    self._taken[seed] += 1
        return picks


@lru_cache(maxsize=1)
def _load(setup: Setup) -> tuple[Model, Tokenizer]:
    policy = Policy(setup.model, ModelSettings(compute=setup.compute), trainable=False)
    if setup.bits is not None:
        _quantise(policy.working, setup.bits)
    if isinstance(setup, Rounded):
        for layer in rounded_layers(policy.working):
            layer.weight.data = rounded(layer.weight.data, setup.per_scale)
    if isinstance(setup, OtherModel):
        special = torch.tensor(policy.tokenizer.all_special_ids, device=policy.device)
        policy.working.get_output_embeddings().register_forward_hook(
            lambda _, __, logits: logits.index_fill_(-1, special, -1e4)
        )
    return policy.working, policy.tokenizer


@lru_cache
def _tokenizer(source: str) -> Tokenizer:
    return _load(Setup(source))[1]


@torch.no_grad()
def _quantise(model: Model, bits: int) -> None:
    """Rounds every linear layer but the output to even levels, with a range for each 32 weights."""
    for layer in rounded_layers(model):
        blocks = layer.weight.float().view(-1, _WEIGHTS_PER_SCALE)
        low, high = blocks.aminmax(dim=1, keepdim=True)
        step = ((high - low) / (2**bits - 1)).clamp(min=1e-12)
        layer.weight.copy_((((blocks - low) / step).round() * step + low).view_as(layer.weight))
