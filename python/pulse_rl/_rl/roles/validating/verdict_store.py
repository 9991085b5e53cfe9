"""A validator's verdicts and scores. They are kept in the bucket, so a restart loses none."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from pulse_rl import _core
from pulse_rl._errors import CorruptError, StreamReplacedError, UntrustedError
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.background import Background
from pulse_rl._rl.roles.bucket import TRANSFERS, in_parallel
from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.records import sign
from pulse_rl._rl.roles.verdicts import Scores, Verdict, add_up, read_verdict
from pulse_rl._rl.roles.windows import Window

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
        self._capacity = threading.Semaphore(TRANSFERS)  # Bounds the uploads that await copying.
        self._lock = threading.Lock()
        self._published = Scores("", {}, 0, {})
        self._stored: dict[UploadId, Verdict] = {}  # Those from `settled_before` onward.
        self._unstored: dict[UploadId, Verdict] = {}
        self._blocked: set[UploadId] = set()  # Their verdict's key holds something else.
        self._deleted_before = 0

    def load(self, run: str) -> None:
        scores = self._bucket.read(Scores, layout.scores(self._name), [self._name])
        if scores is not None and scores.run != run:
            raise StreamReplacedError(
                f"{self._bucket.location}/{layout.validator(self._name)} is left from another "
                "run; delete it, or give each run a prefix of its own"
            )
        self._published = scores or Scores(run, {}, 0, {})
        upload_ids = map(layout.upload_id_of, self._bucket.keys(layout.verdicts(self._name)))
        unsettled = [s for s in upload_ids if s and s.window >= self._published.settled_before]
        self._stored = {v.upload_id: v for v in in_parallel(self._read, unsettled) if v is not None}

    def has_verdict(self, upload_id: UploadId) -> bool:
        with self._lock:
            known = (
                upload_id in self._stored
                or upload_id in self._unstored
                or upload_id in self._blocked
            )
            return known or upload_id.window < self._published.settled_before

    def record(self, verdict: Verdict, upload: bytes | None, logprobs: bytes) -> None:
        """Stores it in the background, through any outage."""
        self._capacity.acquire()
        with self._lock:
            self._unstored[verdict.upload_id] = verdict
        self._start(partial(self._store, verdict, upload, logprobs))

    def publish_scores(self, newest: Window, keep: int) -> None:
        """Stores the scores, and then deletes the old verdicts that they have counted for good."""
        with self._lock:
            last = self._published
            # A verdict may still be in the making for a window that has just closed.
            margin = newest.number - newest.oldest_open + 1
            closed = min(
                [newest.oldest_open - margin, *(upload_id.window for upload_id in self._unstored)]
            )
            before = max(last.settled_before, closed)
            verdicts = [v for v in self._stored.values() if v.window >= last.settled_before]
        settled = add_up(last.settled, (v for v in verdicts if v.window < before))
        scores = Scores(last.run, add_up(last.settled, verdicts), before, settled)
        if scores != last:
            self._bucket.put(layout.scores(self._name), sign(scores, self._key))
            with self._lock:
                self._published = scores
                self._stored = {s: v for s, v in self._stored.items() if s.window >= before}
                self._blocked = {
                    upload_id for upload_id in self._blocked if upload_id.window >= before
                }
        self._delete_before(min(before, newest.number + 1 - keep))

    def _store(self, verdict: Verdict, upload: bytes | None, logprobs: bytes) -> None:
        try:
            stored = self._bucket.retry(partial(self._write, verdict, upload, logprobs))
        finally:
            self._capacity.release()
        with self._lock:
            del self._unstored[verdict.upload_id]
            if stored is not None:
                self._stored[verdict.upload_id] = stored
        if stored is verdict:
            self._on_stored(verdict)

    def _write(self, verdict: Verdict, upload: bytes | None, logprobs: bytes) -> Verdict | None:
        if upload is not None and verdict.accepted:
            # The trainer reads this copy, which the worker can neither change nor delete.
            self._bucket.put(layout.accepted(self._name, verdict.upload_id, verdict.sha256), upload)
            own = layout.logprobs(self._name, verdict.upload_id, verdict.logprobs_sha256)
            self._bucket.put(own, logprobs)
        key = layout.verdict(self._name, verdict.upload_id)
        if self._bucket.create(key, sign(verdict, self._key)):
            return verdict
        _logger.warning("%s is taken: is another validator running with this key?", key)
        return self._read(verdict.upload_id)

    def _read(self, upload_id: UploadId) -> Verdict | None:
        try:
            return read_verdict(self._bucket, self._published.run, self._name, upload_id)
        except (CorruptError, UntrustedError) as error:
            self._bucket.warn(f"ignoring {error}")
            with self._lock:
                self._blocked.add(upload_id)
            return None

    def _delete_before(self, before: int) -> None:
        if before > self._deleted_before:
            keys = self._bucket.keys(layout.validator(self._name))
            old = [
                key
                for key in keys
                if (upload_id := layout.upload_id_of(key)) and upload_id.window < before
            ]
            list(in_parallel(self._bucket.remove, old))
            self._deleted_before = before
