"""One optimizer step of GRPO, from scored groups."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulse_rl._errors import PulseError
from pulse_rl._rl.decoding import log_probabilities, logits_in_one_pass, padded, predict_responses
from pulse_rl._rl.loss import advantages, response_losses
from pulse_rl._rl.policy import Model, Policy
from pulse_rl._rl.rollouts import Rollout, ScoredGroup
from pulse_rl._rl.settings import GrpoSettings
from pulse_rl._rl.shards import own_part

_STEPS_BETWEEN_WARNINGS = 10
_logger = logging.getLogger("pulse_rl")


@dataclass(frozen=True)
class StepReport:
    reward: float
    correct: float  # The share of the rollouts.
    response_tokens: float  # Of the mean rollout.
    loss: float
    kl: float
    clipped: float
    grad_norm: float  # Before clipping.
    gradient_sparsity: float  # The share of the gradient that is exactly zero.
    weight_sparsity: float  # The share of the served weights that the step left bit-identical.


class _Example(NamedTuple):
    prompt: tuple[int, ...]
    rollout: Rollout
    advantage: float


# For a rank that has fewer batches than another. It is in no group, so its share is zero.
_FILLER = _Example((0,), Rollout((0,), (0.0,)), 0.0)


class Snapshot(NamedTuple):
    """Whole tensors, however they are sharded. They may be views, which the next step changes."""

    weights: dict[str, Tensor]
    optimizer: dict[str, Any]


class Learner:
    """Make it before loading a checkpoint, as the KL term's reference is the weights it finds.

    The ranks of a sharded policy make the same calls with the same groups, and divide the work.
    """

    def __init__(self, policy: Policy, settings: GrpoSettings, temperature: float) -> None:
        self.policy = policy
        self._shards = policy.shards
        self._pairs = policy.gradient_pairs()
        self._trained_weights = sum(stored.numel() for _, stored in self._pairs)
        self.optimizer = torch.optim.AdamW(
            [stored for _, stored in self._pairs],
            lr=settings.lr,
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._settings = settings
        self._temperature = temperature
        self._steps_without_gradient = 0
        self._reference = policy.copy_of_working() if settings.kl else None

    def step(self, groups: Sequence[ScoredGroup]) -> StepReport:
        loss, kl, clipped = self.accumulate_gradients(groups)
        gradients = [own_part(stored.grad) for _, stored in self._pairs]
        norm, nonzero = self._measure(gradients)
        if not math.isfinite(norm):
            raise PulseError(f"the gradient's norm is {norm}; the weights were left as they were")
        if 0 < self._settings.max_grad_norm < norm:
            for gradient in gradients:
                gradient.mul_(self._settings.max_grad_norm / norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._watch_for_no_gradient(groups, norm)
        scores = [score for group in groups for score in group.scores]
        return StepReport(
            reward=statistics.fmean(score.reward for score in scores),
            correct=statistics.fmean(score.correct for score in scores),
            response_tokens=statistics.fmean(len(r.tokens) for g in groups for r in g.rollouts),
            loss=loss,
            kl=kl,
            clipped=clipped,
            grad_norm=norm,
            gradient_sparsity=1 - nonzero / self._trained_weights,
            weight_sparsity=self.policy.refresh_and_measure(),
        )

    def accumulate_gradients(self, groups: Sequence[ScoredGroup]) -> list[float]:
        """Leaves the gradient in the stored model. Returns the loss, KL and share clipped."""
        self.policy.working.zero_grad()
        self.optimizer.zero_grad()
        # Both shortcuts are exact: equal responses are computed once, and those that can give no
        # gradient not at all.
        copies = Counter(
            _Example(group.prompt, rollout, advantage)
            for group in groups
            for rollout, advantage in zip(
                group.rollouts, advantages([score.reward for score in group.scores]), strict=True
            )
        )
        useful = [e for e in copies if e.advantage != 0 or self._reference is not None]
        device = self.policy.device
        totals = torch.zeros(3, device=device)
        for batch in self._own_batches(useful):
            with torch.no_grad():
                reference = None if self._reference is None else self._score(self._reference, batch)
            losses = response_losses(
                self._score(self.policy.working, batch),
                padded([example.rollout.logprobs for example in batch], device),
                reference,
                torch.tensor([example.advantage for example in batch], device=device),
                padded([[1] * len(example.rollout.tokens) for example in batch], device).bool(),
                self._settings,
            )
            shares = torch.tensor([copies[e] / copies.total() for e in batch], device=device)
            (losses.loss @ shares * self._shards.count).backward()  # FSDP2 takes the ranks' mean.
            totals += torch.stack(losses).detach() @ shares
            if self.policy.working.dtype != torch.float32:  # A long sum in BF16 drifts by 1%.
                self._move_gradients()
        self._move_gradients()
        for _, stored in self._pairs:
            if stored.grad is None:  # So that momentum still acts.
                stored.grad = torch.zeros_like(stored)
            if self.policy.adapter is not None:  # Every rank holds all of it.
                self._shards.sum(stored.grad).div_(self._shards.count)
        return self._shards.sum(totals).tolist()

    def snapshot(self) -> Snapshot:
        """Only rank 0's is of use."""
        gather = self._shards.gather
        state = self.policy.trained.state_dict(keep_vars=True)
        distinct = {id(tensor): tensor for tensor in state.values()}  # Tied weights stay tied.
        whole = {key: gather(tensor.detach()) for key, tensor in distinct.items()}
        optimizer = self.optimizer.state_dict()
        optimizer["state"] = {
            index: {name: gather(own[name]) for name in sorted(own)}
            for index, own in sorted(optimizer["state"].items())
        }
        return Snapshot({name: whole[id(tensor)] for name, tensor in state.items()}, optimizer)

    @torch.no_grad()
    def restore(self, snapshot: Snapshot | None) -> None:
        """Only rank 0 gives it. The optimizer keeps its own settings."""
        scatter = self._shards.scatter
        for name, tensor in self.policy.trained.state_dict().items():
            tensor.copy_(scatter(snapshot and snapshot.weights[name], tensor))
        saved, state = snapshot and snapshot.optimizer["state"], {}
        if self._shards.sum(torch.tensor(int(bool(saved)), device=self.policy.device)):
            for index, (_, stored) in enumerate(self._pairs):
                like = {"step": torch.zeros(()), "exp_avg": stored, "exp_avg_sq": stored}
                state[index] = {k: scatter(saved and saved[index][k], v) for k, v in like.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.policy.refresh()

    def _own_batches(self, examples: list[_Example]) -> list[list[_Example]]:
        """Every rank gets as many, since each pass gathers the weights from all of them."""
        shards, most_tokens = self._shards, self._settings.batch_tokens
        by_rank = [
            list(_batches(examples[rank :: shards.count], most_tokens))
            for rank in range(shards.count)
        ]
        own = by_rank[shards.rank]
        return own + [[_FILLER]] * (max(map(len, by_rank)) - len(own))

    def _measure(self, gradients: list[Tensor]) -> tuple[float, int]:
        """The whole gradient's norm, and how many of its entries are not zero."""
        norm = torch.nn.utils.get_total_norm(gradients).double()
        nonzero = torch.stack([torch.count_nonzero(gradient) for gradient in gradients]).sum()
        totals = torch.stack([norm**2, nonzero.double()])
        if self.policy.adapter is None:
            self._shards.sum(totals)
        return math.sqrt(totals[0]), int(totals[1])

    def _watch_for_no_gradient(self, groups: Sequence[ScoredGroup], norm: float) -> None:
        rewards = [[score.reward for score in group.scores] for group in groups]
        all_equal = not any(any(advantages(own)) for own in rewards)
        steps = self._steps_without_gradient + 1 if all_equal or norm == 0 else 0
        self._steps_without_gradient = steps
        if steps and steps % _STEPS_BETWEEN_WARNINGS == 0:
            cause = (
                "all the responses to a prompt got the same reward, now "
                f"{statistics.fmean(own[0] for own in rewards):.3g} on average. The task may be "
                "too hard or too easy, the responses too short, or the reward broken"
                if all_equal
                else "the ratio of every token was clipped. The rollouts may be too stale"
            )
            _logger.warning("the rewards have given no gradient for %d steps: %s", steps, cause)

    def _score(self, model: Model, batch: list[_Example]) -> Tensor:
        prompts = [example.prompt for example in batch]
        responses = [example.rollout.tokens for example in batch]
        if self._shards.count > 1:  # FSDP2 does not see a gradient that flows through the cache.
            logits = logits_in_one_pass(model, prompts, responses)
        else:
            logits = predict_responses(model, prompts, responses).logits
        return log_probabilities(logits, padded(responses, logits.device), self._temperature)

    def _move_gradients(self) -> None:
        for working, stored in self._pairs:
            if working is not stored and working.grad is not None:
                gradient, working.grad = working.grad, None
                stored.grad = (
                    gradient.to(stored.dtype) if stored.grad is None else stored.grad.add_(gradient)
                )


def _batches(examples: list[_Example], most_tokens: int) -> Iterator[list[_Example]]:
    """Runs of examples that, padded, stay within the limit. One that is too long goes alone."""
    batch: list[_Example] = []
    for example in examples:
        grown = [*batch, example]
        width = max(len(e.prompt) for e in grown) + max(len(e.rollout.tokens) for e in grown)
        if batch and width * len(grown) > most_tokens:
            yield batch
            grown = [example]
        batch = grown
    if batch:
        yield batch
