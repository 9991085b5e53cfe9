"""A window is one period of a run: the weights to sample from, and each worker's problems.

The trainer opens and signs windows, and the other roles read them through a `WindowFeed`.
"""

import hashlib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pulse_rl._errors import CorruptError, StreamReplacedError, UntrustedError
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket, in_parallel


@dataclass(frozen=True)
class Rules:
    """What all roles must agree on. Windows that are open together have the same rules."""

    task: str
    task_sha256: str
    problems: int
    parameters: int  # The model's.
    weights: Literal["bf16", "fp32"]
    groups: int
    rollouts: int
    max_new_tokens: int
    temperature: float
    proof: int  # Its version.
    agreement: int = 1  # How many validators must accept a group.
    reward_sha256: str = ""  # Of the user's code. The code itself is never in the bucket.


class Assignment(NamedTuple):
    problem: int  # An index into the task's training problems.
    seed: bytes

    def proof_key(self, rollout: int) -> bytes:
        return b"proof" + self.seed + rollout.to_bytes(4, "little")


@dataclass(frozen=True)
class Window:
    run: str  # The stream's id.
    number: int
    oldest_open: int  # Earlier windows are closed for good.
    version: int
    digest: str
    step: int
    workers: tuple[str, ...]
    validators: tuple[str, ...]  # Those that the trainer trusts.
    nonce: str  # Drawn after the workers are chosen, so no key can be made to suit it.
    rules: Rules
    suspended: dict[str, str] = field(default_factory=dict)  # Keys that get no work, and why.

    def upload_ids(self) -> list[layout.UploadId]:
        return [layout.UploadId(self.number, worker) for worker in self.workers]

    def assignments(self, worker: str) -> list[Assignment]:
        """The workers take consecutive runs of one random permutation of the problems."""
        count, groups = self.rules.problems, self.rules.groups
        start, stride = (int.from_bytes(self._hash(use), "little") for use in ("start", "stride"))
        while math.gcd(stride, count) != 1:
            stride += 1
        first = self.workers.index(worker) * groups
        return [
            Assignment((start + stride * (first + group)) % count, self._hash(f"{worker}/{group}"))
            for group in range(groups)
        ]

    def validators_for(self, worker: str) -> tuple[str, ...]:
        """The first `rules.agreement` check the worker's upload, and the rest may stand in."""
        start = int.from_bytes(self._hash("validators"), "little") + self.workers.index(worker)
        first = start % len(self.validators)
        return self.validators[first:] + self.validators[:first]

    def _hash(self, use: str) -> bytes:
        return hashlib.sha256(f"{self.run}/{self.number}/{self.nonce}/{use}".encode()).digest()


class WindowFeed:
    """A bucket's open windows. It never moves back, and skips what the trainer did not sign."""

    def __init__(self, bucket: Bucket, trainer: Collection[str]) -> None:
        self._bucket = bucket
        self._trainer = trainer
        self.newest: Window | None = None
        self.open: dict[int, Window] = {}  # Replaced and never changed, so threads may read it.

    def refresh(self) -> None:
        numbers = layout.window_numbers(self._bucket.keys(layout.WINDOWS))
        newest = self._find_newest(numbers)
        if newest is None:
            return
        known = {n: w for n, w in self.open.items() if n >= newest.oldest_open}
        known[newest.number] = newest
        missing = [n for n in numbers if newest.oldest_open <= n < newest.number and n not in known]
        for window in in_parallel(self._read_or_warn, missing):
            if window is not None and (window.run, window.rules) == (newest.run, newest.rules):
                known[window.number] = window
        self.open, self.newest = dict(sorted(known.items())), newest

    def _find_newest(self, numbers: Iterable[int]) -> Window | None:
        refusal = None
        for number in sorted(numbers, reverse=True):
            if self.newest is not None and number == self.newest.number:
                break
            try:
                window = self._read(number)
            except (CorruptError, UntrustedError) as error:
                self._bucket.warn(f"ignoring {error}")
                refusal = refusal or error
                continue
            if window is None:
                continue
            if self.newest is None:
                return window
            if window.run != self.newest.run:
                raise StreamReplacedError(
                    f"{self._bucket.location} now holds another run; restart this role to join it"
                )
            return max(window, self.newest, key=lambda one: one.number)
        if self.newest is None and isinstance(refusal, UntrustedError):
            raise UntrustedError(f"{refusal}; is keys.trainer the key of this run's trainer?")
        return self.newest

    def _read(self, number: int) -> Window | None:
        window = self._bucket.read(Window, layout.window(number), self._trainer)
        if window is not None and window.number != number:
            raise CorruptError(f"{layout.window(number)}: it is a copy of window {window.number}")
        return window

    def _read_or_warn(self, number: int) -> Window | None:
        try:
            return self._read(number)
        except (CorruptError, UntrustedError) as error:
            self._bucket.warn(f"ignoring {error}")
            return None
