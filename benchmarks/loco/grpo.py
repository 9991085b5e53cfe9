"""GRPO on sums whose answer is one digit, which makes a step cheap enough for hundreds of runs.

A response is one token, so one forward pass over the prompts serves for sampling, for the loss and
for the exact held-out reward.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.common.folders import WORK

SYNC_EVERY = 8
CHARACTERS = "0123456789+-="


@dataclass(frozen=True)
class Training:
    model: str | None  # None for the small one.
    lr: float
    prompts: int
    rollouts: int


class Problems:
    """Those of `results` whose answer is one digit. The held-out ones are never trained on, nor
    pretrained on.
    """

    def __init__(
        self, results: dict[str, int], held_out: int, encode: Callable[[str], list[int]]
    ) -> None:
        sums = [(prompt, str(result)) for prompt, result in results.items() if 0 <= result <= 9]
        random.Random(0).shuffle(sums)
        prompts, answers = (
            torch.tensor([encode(text) for text in texts]) for texts in zip(*sums, strict=True)
        )
        self.held_out = prompts[:held_out], answers[:held_out]
        self.train = prompts[held_out:], answers[held_out:]

    def draw(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        prompts, answers = self.train
        chosen = torch.randint(len(prompts), (count,), generator=generator)
        return prompts[chosen], answers[chosen]


class SmallModel(nn.Module):
    """A transformer of one layer and 266,000 weights, which computes only the last position."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(len(CHARACTERS), width))
        self.places = nn.Parameter(0.02 * torch.randn(6, width))
        self.query, self.keys_and_values, self.out, self.up, self.down, self.head = (
            nn.Parameter(0.02 * torch.randn(shape))
            for shape in (
                (width, width),
                (width, 2 * width),
                (width, width),
                (width, 8 * width),
                (4 * width, width),
                (width, len(CHARACTERS)),
            )
        )

    def forward(self, prompts: Tensor) -> Tensor:
        def normed(values: Tensor) -> Tensor:
            return nn.functional.layer_norm(values, values.shape[-1:])

        inputs = self.tokens[prompts] + self.places
        seen, by_head = normed(inputs), (len(prompts), -1, 4, inputs.shape[-1] // 4)
        query, keys, values = (
            part.reshape(by_head).transpose(1, 2)
            for part in (seen[:, -1] @ self.query, *(seen @ self.keys_and_values).chunk(2, -1))
        )
        attended = nn.functional.scaled_dot_product_attention(query, keys, values)
        last = inputs[:, -1] + attended.flatten(1) @ self.out
        gate, up = (normed(last) @ self.up).chunk(2, -1)
        return normed(last + nn.functional.silu(gate) * up @ self.down) @ self.head


class PretrainedModel(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM  # Which is slow to import.

        super().__init__()
        self.inner: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, prompts: Tensor) -> Tensor:
        logits: Tensor = self.inner(prompts, use_cache=False, logits_to_keep=1).logits
        return logits[:, -1]


@cache
def problems_for(model: str | None) -> Problems:
    if model is None:
        sums = {f"{a}+{b}-{c}=": a + b - c for a, b, c in itertools.product(range(10), repeat=3)}
        return Problems(sums, 128, lambda text: [CHARACTERS.index(letter) for letter in text])
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    # In a run this short, SmolLM2 stays at chance on sums of three terms.
    pairs = {
        f"1+2=3\n{a}{sign}{b}=": result
        for a, b in itertools.product(range(10), repeat=2)
        for sign, result in (("+", a + b), ("-", a - b), ("*", a * b))
    }
    return Problems(pairs, 48, lambda text: tokenizer.encode(text, add_special_tokens=False))


def _log_chances(model: nn.Module, prompts: Tensor) -> Tensor:
    logits: Tensor = model(prompts)
    return logits.log_softmax(-1)


class Trainer:
    """One site's model, with FP32 weights. Its problems and random numbers depend only on the seed,
    the site and the step, so runs of different methods differ by little else than the method.
    """

    def __init__(self, training: Training, seed: int, site: int) -> None:
        self.model = small_model() if training.model is None else PretrainedModel(training.model)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), training.lr, betas=(0.9, 0.99), weight_decay=0, fused=True
        )
        self._problems = problems_for(training.model)
        self._training = training
        self._random = torch.Generator().manual_seed(1000 * seed + site)

    def find_gradient(self) -> None:
        prompts, answers = self._problems.draw(self._training.prompts, self._random)
        chances = _log_chances(self.model, prompts)
        draws = torch.rand(len(prompts), self._training.rollouts, generator=self._random)
        below = chances.detach().exp().cumsum(-1)[:, :-1].contiguous()
        responses = torch.searchsorted(below, draws)
        rewards = (responses == answers).float()
        spread = rewards.std(-1, correction=0, keepdim=True).clamp(min=1e-6)
        advantages = (rewards - rewards.mean(-1, keepdim=True)) / spread
        # The rollouts are on-policy, so PPO's ratio is 1 and nothing is clipped.
        (-advantages * chances.gather(-1, responses)).mean().backward()

    def apply_gradient(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def held_out_reward(self) -> float:
        """The expected reward, from the logits, so it has no sampling noise."""
        prompts, answers = self._problems.held_out
        return float(_log_chances(self.model, prompts).gather(-1, answers).exp().mean())


def small_model() -> SmallModel:
    """It is pretrained the first time."""
    file = WORK / "loco-small-model.pt"
    if not file.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        torch.save(_pretrained().bfloat16().state_dict(), file)
    model = SmallModel()
    model.load_state_dict(torch.load(file))
    return model


def _pretrained(steps: int = 1200) -> SmallModel:
    """Half of the answers that it reads belong to other problems, so RL has much to gain."""
    torch.manual_seed(0)
    model = SmallModel()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    problems, generator = problems_for(None), torch.Generator().manual_seed(0)
    for _ in range(steps):
        prompts, answers = problems.draw(48, generator)
        answers[::2] = problems.draw(24, generator)[1]
        (-_log_chances(model, prompts).gather(-1, answers)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model
