"""Each worker's record with the trainer, which suspends a key that keeps failing or drifting.

It is a file in the trainer's state. The operator restores a key by leaving a request beside it.
"""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pulse_rl import _core
from pulse_rl._rl.files import replace_text
from pulse_rl._rl.pooling import Evidence
from pulse_rl._rl.roles.events import short_key
from pulse_rl._rl.roles.settings import SuspensionSettings
from pulse_rl._rl.roles.training.state_files import read_state_file, write_state_file
from pulse_rl._rl.roles.verdicts import Verdict
from pulse_rl._rl.tolerances import Tolerances
from pulse_rl._rl.votes import Tally, Vote

_FILE = "standings.json"
_REQUESTS = "restore"
_LONGEST_DETAIL = 300
_logger = logging.getLogger("pulse_rl")


@dataclass(frozen=True)
class Failure:
    upload: int  # Its number among the worker's.
    window: int
    reason: str
    detail: str


@dataclass
class Standing:
    uploads: int = 0
    failures: list[Failure] = field(default_factory=list)  # The recent ones.
    evidence: Evidence = field(default_factory=Evidence)
    suspended: str = ""  # Why, if it is.
    first_window: int = 0  # Uploads from before a key was restored are neither used nor counted.
    counted: list[int] = field(default_factory=list)  # Open windows, which a restart reads again.
    tally: Tally = field(default_factory=Tally)


@dataclass(frozen=True)
class _Stored:
    workers: dict[str, Standing]


class Standings:
    def __init__(
        self, folder: Path, settings: SuspensionSettings, tolerances: Tolerances, temperature: float
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._tolerances = tolerances
        self._temperature = temperature
        self._workers = read_standings(folder)
        self._lock = threading.Lock()

    def suspended(self) -> dict[str, str]:
        with self._lock:
            return {key: one.suspended for key, one in self._workers.items() if one.suspended}

    def admits(self, verdict: Verdict) -> bool:
        with self._lock:
            standing = self._workers.get(verdict.worker, Standing())
            return not standing.suspended and verdict.window >= standing.first_window

    def count(
        self,
        verdict: Verdict,
        failed: bool,
        oldest_open: int,
        votes: Mapping[str, Sequence[Vote]] | None = None,
        agreement: int = 1,
    ) -> None:
        """For an upload that it `admits`, with each validator's `votes`. It may suspend the key."""
        with self._lock:
            standing = self._workers.setdefault(verdict.worker, Standing())
            if verdict.window in standing.counted:
                return
            standing.counted = [w for w in standing.counted if w >= oldest_open] + [verdict.window]
            standing.uploads += 1
            why = self._count_failures(standing, verdict, failed) or self._pool(standing, verdict)
            if votes and self._settings.pooled:
                why = why or standing.tally.add(votes, agreement)
            if why:
                standing.suspended = f"in window {verdict.window}, {why}"
                _logger.warning(
                    "suspended worker %s: %s. `pulse-rl workers --restore` lets it back in",
                    *(short_key(verdict.worker), standing.suspended),
                )

    def save(self) -> None:
        with self._lock:
            write_state_file(self._folder / _FILE, _Stored(self._workers))

    def take_requests(self, next_window: int) -> None:
        for worker in requested_restores(self._folder):
            with self._lock:
                if (old := self._workers.get(worker)) is not None and old.suspended:
                    self._workers[worker] = Standing(old.uploads, first_window=next_window)
                    _logger.info("restored worker %s", short_key(worker))
            self.save()
            (self._folder / _REQUESTS / worker).unlink(missing_ok=True)

    def _pool(self, standing: Standing, verdict: Verdict) -> str:
        for group in verdict.groups if self._settings.pooled else ():
            if why := standing.evidence.add(group.drift, self._tolerances, self._temperature):
                return why
        return ""

    def _count_failures(self, standing: Standing, verdict: Verdict, failed: bool) -> str:
        most, among = self._settings.failures, self._settings.uploads
        standing.failures = [f for f in standing.failures if f.upload > standing.uploads - among]
        if not failed:
            return ""
        detail = verdict.detail[:_LONGEST_DETAIL]
        standing.failures.append(Failure(standing.uploads, verdict.window, verdict.reason, detail))
        if not 0 < most <= len(standing.failures):
            return ""
        return (
            f"{len(standing.failures)} of its last {min(among, standing.uploads)} uploads had "
            f"been rejected, the last for {verdict.reason}: {detail}"
        )


def read_standings(folder: Path) -> dict[str, Standing]:
    stored = read_state_file(folder / _FILE, _Stored)
    return stored.workers if stored else {}


def request_restore(folder: Path, workers: Iterable[str]) -> None:
    _core.make_folders(folder / _REQUESTS)
    for worker in workers:
        replace_text(folder / _REQUESTS / worker, "")


def requested_restores(folder: Path) -> list[str]:
    return sorted(file.name for file in (folder / _REQUESTS).glob("[0-9a-f]" * 64))
