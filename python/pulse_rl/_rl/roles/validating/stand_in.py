"""Decides when a validator checks an upload of another's share, because that one does not."""

import threading
import time
from collections.abc import Collection
from typing import Literal

from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.events import short_key
from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.windows import Window


class StandIn:
    """A validator that once took longer than `patience` is not waited for until it keeps up again.

    The time decides only who does the work. A wrong guess costs one needless check.
    """

    def __init__(self, bucket: Bucket, name: str, patience: float) -> None:
        self._bucket = bucket
        self._name = name
        self._patience = patience
        self._lock = threading.Lock()
        self._waiting_since: dict[UploadId, float] = {}
        self._absent: dict[str, UploadId] = {}  # With the last upload that was checked for each.

    def is_own(self, window: Window, worker: str) -> bool:
        """A validator that the trainer does not trust has no share, and checks everything."""
        return self._name not in window.validators_for(worker)[window.rules.agreement :]

    def decide(self, window: Window, worker: str) -> Literal["check", "wait", "judged"]:
        """For an upload that is in the bucket, and that is not this validator's own."""
        upload_id, order = UploadId(window.number, worker), window.validators_for(worker)
        silent = [v for v in order if v == self._name or not self._has_judged(v, upload_id)]
        lacking = window.rules.agreement - (len(order) - len(silent))
        if lacking <= 0:
            return "judged"
        ahead = silent[: silent.index(self._name)]
        with self._lock:
            missed = {v: self._absent[v] for v in ahead if v in self._absent}
        back = [v for v, last in missed.items() if self._has_judged(v, last)]
        with self._lock:
            for validator in back:
                self._absent.pop(validator, None)
            expected = [v for v in ahead if v not in self._absent]
            if len(expected) < lacking:
                self._absent.update({v: upload_id for v in ahead if v in self._absent})
                return "check"
            now = time.monotonic()
            if now - self._waiting_since.setdefault(upload_id, now) >= self._patience:
                self._waiting_since[upload_id] = now  # The next in order gets as long.
                for validator in expected[:lacking]:
                    self._absent[validator] = upload_id
                    self._bucket.warn(f"validator {short_key(validator)} is away or behind")
            return "wait"

    def keep_only(self, windows: Collection[int]) -> None:
        with self._lock:
            self._waiting_since = {
                upload_id: since
                for upload_id, since in self._waiting_since.items()
                if upload_id.window in windows
            }

    def _has_judged(self, validator: str, upload_id: UploadId) -> bool:
        return self._bucket.size(layout.verdict(validator, upload_id)) is not None
