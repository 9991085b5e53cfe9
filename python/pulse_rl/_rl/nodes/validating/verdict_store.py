"""A validator's verdicts and scores. The bucket is their only home, so a restart loses none."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from pulse_rl import _core
from pulse_rl._errors import CorruptError, StreamReplacedError, UntrustedError
from pulse_rl._rl.nodes import layout
from pulse_rl._rl.nodes.background import Background
from pulse_rl._rl.nodes.bucket import TRANSFERS, in_parallel
from pulse_rl._rl.nodes.layout import Slot
from pulse_rl._rl.nodes.records import sign
from pulse_rl._rl.nodes.verdicts import Scores, Verdict, WorkerScore, add_up, read_verdict
from pulse_rl._rl.nodes.windows import Window

_logger = logging.getLogger("pulse_rl")


class VerdictStore:
    def __init__(
        self,
        key: _core.SigningKey,
        background: Background,
        on_stored: Callable[[Verdict], None],
    ) -> None:
        self._bucket = background.bucket
        self._key = key
        self._name = key.public_key()
        self._on_stored = on_stored
        self._start = background.executor(TRANSFERS)
        self._room = threading.Semaphore(TRANSFERS)  # For uploads that wait to be copied.
        self._lock = threading.Lock()
        self._published = Scores("", {}, 0, {})
        self._stored: dict[Slot, Verdict] = {}  # Those that are not yet settled.
        self._unstored: dict[Slot, Verdict] = {}
        self._blocked: set[Slot] = set()  # Whose verdict's key holds something else.
        self._deleted_before = 0

    def load(self, run: str) -> list[Verdict]:
        scores = self._bucket.read(Scores, layout.scores(self._name), [self._name])
        if scores is not None and scores.run != run:
            raise StreamReplacedError(
                f"{self._bucket.location}/{layout.validator(self._name)} is left from another "
                "run; delete it, or give each run a prefix of its own"
            )
        self._published = scores or Scores(run, {}, 0, {})
        slots = map(layout.slot_of, self._bucket.keys(layout.verdicts(self._name)))
        unsettled = [s for s in slots if s and s.window >= self._published.settled_before]
        self._stored = {v.slot: v for v in in_parallel(self._read, unsettled) if v is not None}
        return list(self._stored.values())

    def is_judged(self, slot: Slot) -> bool:
        with self._lock:
            known = slot in self._stored or slot in self._unstored or slot in self._blocked
            return known or slot.window < self._published.settled_before

    def score_of(self, worker: str) -> WorkerScore:
        with self._lock:
            own = [v for v in (self._stored | self._unstored).values() if v.worker == worker]
            return add_up(self._published.settled, own).get(worker, WorkerScore())

    def record(self, verdict: Verdict, upload: bytes | None) -> None:
        """Stores it in the background, through any outage."""
        self._room.acquire()
        with self._lock:
            self._unstored[verdict.slot] = verdict
        self._start(partial(self._store, verdict, upload))

    def publish_scores(self, newest: Window, keep: int) -> None:
        """Then deletes the old verdicts, which those scores have taken in."""
        with self._lock:
            last = self._published
            # One more round of windows gives a verdict that is being made the time to arrive.
            margin = newest.number - newest.oldest_open + 1
            closed = min([newest.oldest_open - margin, *(slot.window for slot in self._unstored)])
            before = max(last.settled_before, closed)
            verdicts = [v for v in self._stored.values() if v.window >= last.settled_before]
        settled = add_up(last.settled, (v for v in verdicts if v.window < before))
        scores = Scores(last.run, add_up(last.settled, verdicts), before, settled)
        if scores != last:
            self._bucket.put(layout.scores(self._name), sign(scores, self._key))
            with self._lock:
                self._published = scores
                self._stored = {s: v for s, v in self._stored.items() if s.window >= before}
                self._blocked = {slot for slot in self._blocked if slot.window >= before}
        self._delete_before(min(before, newest.number + 1 - keep))

    def _store(self, verdict: Verdict, upload: bytes | None) -> None:
        try:
            stored = self._bucket.retry(partial(self._write, verdict, upload))
        finally:
            self._room.release()
        with self._lock:
            del self._unstored[verdict.slot]
            if stored is not None:
                self._stored[verdict.slot] = stored
        if stored is verdict:
            self._on_stored(verdict)

    def _write(self, verdict: Verdict, upload: bytes | None) -> Verdict | None:
        if upload is not None and verdict.accepted:
            # The trainer reads this copy, which the worker can neither change nor delete.
            self._bucket.put(layout.accepted(self._name, verdict.slot, verdict.sha256), upload)
        key = layout.verdict(self._name, verdict.slot)
        if self._bucket.create(key, sign(verdict, self._key)):
            return verdict
        _logger.warning("%s is taken: is another validator running with this key?", key)
        return self._read(verdict.slot)

    def _read(self, slot: Slot) -> Verdict | None:
        try:
            return read_verdict(self._bucket, self._published.run, self._name, slot)
        except (CorruptError, UntrustedError) as error:
            self._bucket.warn(f"ignoring {error}")
            with self._lock:
                self._blocked.add(slot)
            return None

    def _delete_before(self, before: int) -> None:
        if before > self._deleted_before:
            keys = self._bucket.keys(layout.validator(self._name))
            old = [key for key in keys if (slot := layout.slot_of(key)) and slot.window < before]
            list(in_parallel(self._bucket.remove, old))
            self._deleted_before = before
