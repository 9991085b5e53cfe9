"""Proves that a model sampled a rollout, and checks such a claim with one forward pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_rl import _core
from pulse_rl._draws import misses, rollout_seed
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.decoding import Tokens
from pulse_rl._rl.pooling import Drift
from pulse_rl._rl.replay import Replay, Values, replay
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.tolerances import Tolerances

__all__ = [
    "PROOF_BYTES_PER_TOKEN",
    "PROOF_VERSION",
    "Claim",
    "Passed",
    "Rejection",
    "Tolerances",
    "burst_needed",
    "check_group",
    "check_text",
    "drift_of",
    "logprobs_agree",
    "make_proof",
    "tokens_problem",
]

PROOF_VERSION = _core.PROOF_VERSION
PROOF_BYTES_PER_TOKEN = _core.PROOF_BYTES_PER_TOKEN

Check: TypeAlias = Literal["form", "ending", "proof", "logprobs", "draws"]

_MISMATCHES: dict[Check, str] = {
    "proof": "the proof does not match the model's hidden states",
    "logprobs": "the log-probabilities are not the model's",
    "draws": "the text is not what the assigned draws select",
}
_LOWEST_LOGPROB = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Claim:
    """One rollout. The first three fields come from the worker, and so may hold any values."""

    tokens: Tokens
    logprobs: Sequence[float]
    proof: bytes
    key: bytes
    seed: bytes  # The group's.
    index: int  # The rollout's place in its group.


@dataclass(frozen=True)
class Rejection:
    check: Check
    reason: str


class Errors(NamedTuple):
    """How far each token of a claim lies from its replay, by each measure."""

    proof: Values
    logprobs: Values
    draws: Values


class Passed(NamedTuple):
    logprobs: Values  # The validator's own.
    errors: Errors


def make_proof(hidden: Tensor, tokens: Tokens, key: bytes) -> bytes:
    """`hidden` has a row for each token: the last hidden state, whose logits gave that token."""
    if hidden.dim() != 2 or len(hidden) != len(tokens):
        raise InvalidArgumentError(
            f"{len(tokens)} tokens need as many hidden states, not a shape of {list(hidden.shape)}"
        )
    return _core.make_proof(_floats(hidden), tokens, key)


def check_group(
    sampler: Sampler, prompt: Tokens, claims: Sequence[Claim], tolerances: Tolerances | None = None
) -> list[Rejection | Passed]:
    """For each claim, why `sampler` cannot have given it for `prompt`, unless it can."""
    findings: dict[int, Rejection | Passed] = {
        i: rejection for i, claim in enumerate(claims) if (rejection := check_text(sampler, claim))
    }
    # Responses of one length share a batch without padding.
    readable = [i for i in range(len(claims)) if i not in findings]
    readable.sort(key=lambda i: len(claims[i].tokens))
    temperature = sampler.settings.temperature
    replays = replay(sampler.model, prompt, [claims[i].tokens for i in readable], temperature)
    for i, replayed in zip(readable, replays, strict=True):
        errors = measure(claims[i], replayed)
        rejections = find_rejections(errors, tolerances or Tolerances(), temperature)
        findings[i] = next(rejections, None) or Passed(replayed.logprobs, errors)
    return [findings[i] for i in range(len(claims))]


def check_text(sampler: Sampler, claim: Claim) -> Rejection | None:
    """The checks that need no forward pass. A claim that passes is safe to give to the model."""
    if (problem := _form_problem(sampler, claim)) is not None:
        return Rejection("form", problem)
    if (problem := _ending_problem(sampler, claim.tokens)) is not None:
        return Rejection("ending", problem)
    return None


def tokens_problem(sampler: Sampler, tokens: Tokens) -> str | None:
    """What `check_text` would say of these tokens, whatever came with them."""
    return _ids_problem(sampler, tokens) or _ending_problem(sampler, tokens)


def measure(claim: Claim, replayed: Replay) -> Errors:
    hidden = _floats(replayed.hidden)
    distances = _core.proof_distances(claim.proof, hidden, claim.tokens, claim.key)
    return Errors(
        proof=np.array(distances),
        logprobs=np.abs(np.array(claim.logprobs, np.float64) - replayed.logprobs),
        draws=misses(replayed.races, claim.tokens, rollout_seed(claim.seed, claim.index)),
    )


def find_rejections(errors: Errors, limits: Tolerances, temperature: float) -> Iterator[Rejection]:
    """A rejection for each measure that is past its tolerance."""
    for check, mismatch in _MISMATCHES.items():
        drift, burst = (limits.at(temperature, check, kind) for kind in ("drift", "burst"))
        if excess := _excess(getattr(errors, check), drift, burst):
            yield Rejection(check, f"{mismatch} {excess}")


def burst_needed(errors: Values, drift: float) -> float:
    """The least burst with which these errors pass."""
    start, end = _worst_run(errors, drift)
    return float((errors[start:end] - drift).sum()) / (1 + math.log(len(errors)))


def drift_of(group: Sequence[Errors]) -> Drift:
    by_rollout = (Drift(len(one.proof), *(float(e @ e) for e in one)) for one in group)
    return sum(by_rollout, Drift())


def logprobs_agree(
    first: Sequence[float], second: Sequence[float], limits: Tolerances, temperature: float
) -> bool:
    """Whether two validators can both have found a worker's within `limits` of their own."""
    halfway = np.abs(np.subtract(first, second)) / 2
    none = np.zeros_like(halfway)
    return not any(find_rejections(Errors(none, halfway, none), limits, temperature))


def _form_problem(sampler: Sampler, claim: Claim) -> str | None:
    if (problem := _ids_problem(sampler, claim.tokens)) is not None:
        return problem
    count = len(claim.tokens)
    if len(claim.logprobs) != count:
        return f"there are {len(claim.logprobs)} log-probabilities for {count} tokens"
    if len(claim.proof) != (size := count * PROOF_BYTES_PER_TOKEN):
        return f"the proof has {len(claim.proof)} bytes, but {count} tokens need {size}"
    for position, logprob in enumerate(claim.logprobs):
        if not _LOWEST_LOGPROB <= logprob <= 0:
            return f"the log-probability of token {position} is not a finite number of at most 0"
    return None


def _ids_problem(sampler: Sampler, tokens: Tokens) -> str | None:
    if not 1 <= len(tokens) <= sampler.max_new_tokens:
        return f"the response has {len(tokens)} tokens, and must have 1 to {sampler.max_new_tokens}"
    vocabulary = sampler.vocabulary
    for position, token in enumerate(tokens):
        if not 0 <= token < vocabulary:
            return f"token {position} is not one of the model's {vocabulary} ids"
    return None


def _ending_problem(sampler: Sampler, tokens: Tokens) -> str | None:
    for position, token in enumerate(tokens[:-1]):
        if sampler.ends_response(token):
            return f"the response goes on after token {position}, which ends it"
    if len(tokens) < sampler.max_new_tokens and not sampler.ends_response(tokens[-1]):
        return (
            f"the response stops after {len(tokens)} of {sampler.max_new_tokens} tokens, "
            "with no token that ends it"
        )
    return None


def _excess(errors: Values, drift: float, burst: float) -> str | None:
    """Describes the run of tokens that most exceeds `drift` a token, if `burst` cannot cover it."""
    if not (finite := np.isfinite(errors)).all():
        return f"at token {finite.argmin()}, where the model's output is not finite"
    if burst_needed(errors, drift) <= burst:
        return None
    start, end = _worst_run(errors, drift)
    allowance = burst * (1 + math.log(len(errors)))
    where = f"token {start}" if end == start + 1 else f"tokens {start} to {end - 1}"
    limit = drift + allowance / (end - start)
    return f"at {where}: off by {errors[start:end].mean():.3g} a token, with {limit:.3g} allowed"


def _worst_run(errors: Values, drift: float) -> tuple[int, int]:
    totals = np.concatenate([[0], np.cumsum(errors - drift)])
    end = int((totals - np.minimum.accumulate(totals)).argmax())
    return int(totals[: end + 1].argmin()), end


def _floats(hidden: Tensor) -> NDArray[np.float32]:
    return hidden.detach().to("cpu", torch.float32).contiguous().numpy()
