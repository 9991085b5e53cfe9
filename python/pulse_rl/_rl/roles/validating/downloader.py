"""Finds and downloads uploads beside the validator's checks, in bounded memory.

It asks for each expected upload by name and lists no worker's prefix, so junk there costs nothing.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pulse_rl._errors import CancelledError, PulseError
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.background import Background
from pulse_rl._rl.roles.bucket import TRANSFERS
from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.uploads import max_upload_bytes
from pulse_rl._rl.roles.validating.stand_in import StandIn
from pulse_rl._rl.roles.windows import Window, WindowFeed

_POLLS_AFTER_A_FAILURE = 10
# Few, since their own validators may still judge them while they wait here.
_MOST_WAITING_FOR_OTHERS = 4


class Download(NamedTuple):
    window: Window
    worker: str
    size: int
    body: bytes | None  # None if it is over the limit.

    @property
    def upload_id(self) -> UploadId:
        return UploadId(self.window.number, self.worker)


class Downloader:
    def __init__(
        self,
        feed: WindowFeed,
        has_verdict: Callable[[UploadId], bool],
        stand_in: StandIn,
        background: Background,
        poll: float,
    ) -> None:
        self._bucket = background.bucket
        self._feed = feed
        self._has_verdict = has_verdict
        self._stand_in = stand_in
        self._wake = background.wake
        self._start = background.executor(TRANSFERS)
        self._retry_delay = _POLLS_AFTER_A_FAILURE * poll
        self._capacity = threading.Semaphore(TRANSFERS)  # Bounds the downloads that await a check.
        self._lock = threading.Lock()
        self._waiting: list[Download] = []
        self._handled: set[UploadId] = set()  # Being looked for, downloaded, or needing no check.
        self._for_others: set[UploadId] = set()  # Of other shares, being downloaded or waiting.
        self._last_upload: dict[str, int] = {}
        self._retry_at: dict[UploadId, float] = {}  # When to try again each that failed.

    def poll(self) -> None:
        self._feed.refresh()
        windows, now = self._feed.open, time.monotonic()
        self._stand_in.keep_only(windows)
        with self._lock:
            self._handled = {
                upload_id for upload_id in self._handled if upload_id.window in windows
            }
            self._retry_at = {
                upload_id: end for upload_id, end in self._retry_at.items() if end > now
            }
            for window in windows.values():
                for upload_id in window.upload_ids():
                    if upload_id in self._handled or upload_id in self._retry_at:
                        continue
                    if self._has_verdict(upload_id):
                        self._note_upload(upload_id)
                    else:
                        self._handled.add(upload_id)
                        self._start(partial(self._look, window, upload_id))

    def take(self) -> Download | None:
        """Its own share first, and of that the oldest window, which is the nearest to closing."""
        with self._lock:
            if not self._waiting:
                return None
            download = min(
                self._waiting, key=lambda one: (one.upload_id in self._for_others, one.upload_id)
            )
            self._waiting.remove(download)
            self._for_others.discard(download.upload_id)
        self._capacity.release()
        return download

    def retry_later(self, upload_id: UploadId) -> None:
        """Not at once, or an upload that keeps failing would keep all newer ones waiting."""
        with self._lock:
            self._handled.discard(upload_id)
            self._for_others.discard(upload_id)
            self._retry_at[upload_id] = time.monotonic() + self._retry_delay

    def _look(self, window: Window, upload_id: UploadId) -> None:
        # Workers upload in order, so one that is missing after a later one came will never come.
        skipped = self._last_upload.get(upload_id.worker, -1) > upload_id.window
        try:
            size = self._bucket.size(layout.upload(upload_id))
            is_done = skipped if size is None else self._handle(window, upload_id, size)
            if not is_done:
                with self._lock:
                    self._handled.discard(upload_id)
                    self._for_others.discard(upload_id)
        except CancelledError:
            raise
        except (PulseError, OSError) as error:
            # It may be the store's fault, so there is no verdict; the other workers go on.
            self._bucket.warn(f"{error}; trying again")
            self.retry_later(upload_id)

    def _handle(self, window: Window, upload_id: UploadId, size: int) -> bool:
        """Returns whether there is no need to look at the upload again."""
        if not self._stand_in.is_own(window, upload_id.worker):
            decision = self._stand_in.decide(window, upload_id.worker)
            with self._lock:
                self._note_upload(upload_id)
                if decision != "check" or len(self._for_others) >= _MOST_WAITING_FOR_OTHERS:
                    return decision == "judged"
                self._for_others.add(upload_id)
        return self._download(window, upload_id, size)

    def _download(self, window: Window, upload_id: UploadId, size: int) -> bool:
        while not self._capacity.acquire(timeout=0.1):
            self._bucket.check_open()
        limit, download = max_upload_bytes(window.rules), None
        try:
            if size > limit:
                download = Download(window, upload_id.worker, size, None)
            elif (body := self._bucket.get(layout.upload(upload_id), limit)) is not None:
                download = Download(window, upload_id.worker, len(body), body)
        finally:
            if download is None:
                self._capacity.release()
        if download is not None:
            with self._lock:
                self._waiting.append(download)
                self._note_upload(upload_id)
            self._wake.set()
        return download is not None

    def _note_upload(self, upload_id: UploadId) -> None:
        self._last_upload[upload_id.worker] = max(
            upload_id.window, self._last_upload.get(upload_id.worker, -1)
        )
