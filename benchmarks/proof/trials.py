"""Honest and false rollouts: what a worker hands in, and the errors that a validator finds."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from pulse_rl._rl.proof import Claim, Errors, make_proof, measure
from pulse_rl._rl.replay import Replay
from pulse_rl._rl.rollouts import Rollout

from .passes import Assignment, OtherModel, Setup


@dataclass
class Trial:
    label: str
    assignment: Assignment
    rollouts: Sequence[Rollout]  # As claimed.
    replays: Sequence[Replay]
    target: Literal["accept", "reject"] | None = None
    proofs: Sequence[bytes] | None = None  # By default they are made from the claimed states.
    can_be_cut: bool = True  # Whether a rollout that is cut short is still false in this way.
    _errors: dict[int | None, list[Errors]] = field(default_factory=dict, init=False)

    def claims(self, length: int | None = None) -> list[Claim]:
        claims = []
        for number, rollout in enumerate(self.rollouts):
            assert rollout.hidden is not None
            group, index = divmod(number, self.assignment.group_size)
            seed, tokens = self.assignment.seed(group), rollout.tokens[:length]
            key = seed + bytes([index])
            if self.proofs is None:
                proof = make_proof(rollout.hidden[:length], tokens, key)
            else:
                proof = self.proofs[number]
            claims.append(Claim(tokens, rollout.logprobs[:length], proof, key, seed, index))
        return claims

    def errors(self, length: int | None = None) -> list[Errors]:
        """With `length`, each response is first cut to that many tokens."""
        if length not in self._errors:
            self._errors[length] = [
                measure(
                    claim, Replay(one.hidden[:length], one.logprobs[:length], one.races[:length])
                )
                for claim, one in zip(self.claims(length), self.replays, strict=True)
            ]
        return self._errors[length]


def trial(label: str, assignment: Assignment, worker: Setup, validator: Setup) -> Trial:
    rollouts = assignment.sample(worker)
    return Trial(label, assignment, rollouts, assignment.replay(validator, rollouts))


def honest(assignment: Assignment, every_kind: bool = True) -> Iterator[Trial]:
    bf16, fp32 = Setup(assignment.model), Setup(assignment.model, "fp32")
    pairs = {
        "BF16 worker, FP32 validator": (bf16, fp32),
        "FP32 worker, BF16 validator": (fp32, bf16),
    }
    if every_kind:
        pairs |= {
            "Both FP32, batches of 64 and 16": (fp32, fp32),
            "Both BF16, batches of 64 and 16": (bf16, bf16),
            "Both BF16, batches of 64 and 5": (bf16, replace(bf16, batch=5)),
            "Both BF16, 1 and 2 threads": (bf16, replace(bf16, threads=2)),
            "Both BF16, SDPA and eager attention": (bf16, replace(bf16, attention="eager")),
        }
    for label, pair in pairs.items():
        yield replace(trial(label, assignment, *pair), target="accept")


def false_proofs(assignment: Assignment) -> Iterator[Trial]:
    true = trial("", assignment, Setup(assignment.model), Setup(assignment.model))
    proofs = [claim.proof for claim in true.claims()]
    noise = random.Random(0)
    others = zip(proofs, _others(assignment, len(proofs)), strict=True)
    for label, false in {
        "A proof of zeros": [bytes(len(proof)) for proof in proofs],
        "A random proof": [noise.randbytes(len(proof)) for proof in proofs],
        "Another rollout's proof": [(proofs[i] * len(own))[: len(own)] for own, i in others],
    }.items():
        yield replace(true, label=label, target="reject", proofs=false, can_be_cut=False)


def false_states(assignment: Assignment) -> Iterator[Trial]:
    """The equivalent of a constant or a copied proof, for the designs that have no key."""
    true = trial("", assignment, Setup(assignment.model), Setup(assignment.model))
    zeros, copies = [], []
    for number, own in enumerate(true.rollouts):
        other = true.rollouts[number - assignment.group_size].hidden
        assert own.hidden is not None and other is not None
        zeros.append(replace(own, hidden=torch.zeros_like(own.hidden)))
        copies.append(replace(own, hidden=other[torch.arange(len(own.tokens)) % len(other)]))
    yield replace(true, label="States of zeros", rollouts=zeros)
    yield replace(true, label="Another prompt's states", rollouts=copies)


def edits(assignment: Assignment) -> Iterator[Trial]:
    """Replaces one token with a token of some other rollout, which is hard to catch."""
    setup = Setup(assignment.model)
    true = trial("", assignment, setup, setup)
    ends = assignment.sampler(setup).ends_response
    used = [token for rollout in true.rollouts for token in rollout.tokens if not ends(token)]
    chance = random.Random(0)
    rollouts = []
    for rollout in true.rollouts:
        tokens = list(rollout.tokens)
        # An edit that broke the ending would be too easy to catch.
        position = chance.choice([i for i, token in enumerate(tokens) if not ends(token)] or [0])
        tokens[position] = chance.choice([token for token in used if token != tokens[position]])
        rollouts.append(replace(rollout, tokens=tuple(tokens)))
    edited = Trial("", assignment, rollouts, assignment.replay(setup, rollouts), can_be_cut=False)
    old_proofs = [claim.proof for claim in true.claims()]
    yield replace(edited, label="One token edited", target="reject", proofs=old_proofs)
    yield replace(edited, label="One token edited, proof remade from the old states")
    yield rescored("One token edited, rescored", edited)


def other_weights(assignment: Assignment, other_model: str) -> Iterator[Trial]:
    right = Setup(assignment.model)
    for name, worker in {
        "Another model": OtherModel(other_model),
        "4-bit weights": replace(right, bits=4),
    }.items():
        wrong = trial(name, assignment, worker, right)
        yield replace(wrong, target="reject")
        yield rescored(f"{name}, rescored", wrong)
    yield trial("8-bit weights", assignment, replace(right, bits=8), right)


def other_draws(assignment: Assignment) -> Trial:
    """The right model's text, from other draws: as if the best of many were handed in."""
    true = trial("", assignment, Setup(assignment.model), Setup(assignment.model))
    order = _others(assignment, len(true.rollouts))
    rollouts, replays = [true.rollouts[i] for i in order], [true.replays[i] for i in order]
    return Trial("The right model, other draws", assignment, rollouts, replays)


def stale(assignment: Assignment, first: str, later: Mapping[int, str]) -> Iterator[Trial]:
    """In FP32, so that only the weights differ."""
    for steps, folder in later.items():
        label = f"Weights {steps} step{'s' * (steps > 1)} stale"
        yield trial(label, assignment, Setup(first, "fp32"), Setup(folder, "fp32"))


def rescored(label: str, written: Trial) -> Trial:
    """The cheat scores its text with the right model, and gets exactly the validator's states."""
    rollouts = [
        Rollout(rollout.tokens, tuple(replayed.logprobs), replayed.hidden)
        for rollout, replayed in zip(written.rollouts, written.replays, strict=True)
    ]
    return replace(written, label=label, rollouts=rollouts)


def _others(assignment: Assignment, count: int) -> list[int]:
    """For each rollout, another of its group."""
    return [i - i % assignment.group_size + (i - 1) % assignment.group_size for i in range(count)]
