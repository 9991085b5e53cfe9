"""Finds and downloads uploads beside the validator's checks, in bounded memory.

It asks for each open slot by name and lists no worker's prefix, so junk there costs nothing.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pulse_rl._errors import CancelledError, PulseError
from pulse_rl._rl.nodes import layout
from pulse_rl._rl.nodes.background import Background
from pulse_rl._rl.nodes.bucket import TRANSFERS
from pulse_rl._rl.nodes.layout import Slot
from pulse_rl._rl.nodes.uploads import max_upload_bytes
from pulse_rl._rl.nodes.windows import Window, WindowFeed

_POLLS_AFTER_A_FAILURE = 10


class Download(NamedTuple):
    window: Window
    worker: str
    size: int
    body: bytes | None  # None if it is over the limit.

    @property
    def slot(self) -> Slot:
        return Slot(self.window.number, self.worker)


class Downloader:
    def __init__(
        self,
        feed: WindowFeed,
        is_judged: Callable[[Slot], bool],
        background: Background,
        poll: float,
    ) -> None:
        self._bucket = background.bucket
        self._feed = feed
        self._is_judged = is_judged
        self._wake = background.wake
        self._start = background.executor(TRANSFERS)
        self._rest = _POLLS_AFTER_A_FAILURE * poll
        self._room = threading.Semaphore(TRANSFERS)  # For bodies that wait.
        self._lock = threading.Lock()
        self._waiting: list[Download] = []
        self._taken: set[Slot] = set()  # Being asked for, downloaded, or passed over by its worker.
        self._last_upload: dict[str, int] = {}
        self._resting: dict[Slot, float] = {}  # Each failed, and is left until then.

    def poll(self) -> None:
        self._feed.refresh()
        windows, now = self._feed.open, time.monotonic()
        with self._lock:
            self._taken = {slot for slot in self._taken if slot.window in windows}
            self._resting = {slot: end for slot, end in self._resting.items() if end > now}
            for window in windows.values():
                for slot in window.slots():
                    if slot in self._taken or slot in self._resting:
                        continue
                    if self._is_judged(slot):
                        self._note_upload(slot)
                    else:
                        self._taken.add(slot)
                        self._start(partial(self._look, window, slot))

    def take(self) -> Download | None:
        """The upload of the oldest window, which is the nearest to closing."""
        with self._lock:
            if not self._waiting:
                return None
            download = min(self._waiting, key=lambda one: one.window.number)
            self._waiting.remove(download)
        self._room.release()
        return download

    def retry_later(self, slot: Slot) -> None:
        """Not at once, or an upload that keeps failing would keep all newer ones waiting."""
        with self._lock:
            self._taken.discard(slot)
            self._resting[slot] = time.monotonic() + self._rest

    def _look(self, window: Window, slot: Slot) -> None:
        # Workers upload in order, so a slot that is empty after a later one was filled stays so.
        passed_over = self._last_upload.get(slot.worker, -1) > slot.window
        try:
            size = self._bucket.size(layout.upload(slot))
            if (size is None or not self._download(window, slot, size)) and not passed_over:
                with self._lock:
                    self._taken.discard(slot)
        except CancelledError:
            raise
        except (PulseError, OSError) as error:
            # It may be the store's fault, so there is no verdict; the other workers go on.
            self._bucket.warn(f"{error}; trying again")
            self.retry_later(slot)

    def _download(self, window: Window, slot: Slot, size: int) -> bool:
        while not self._room.acquire(timeout=0.1):
            self._bucket.check_open()
        limit, download = max_upload_bytes(window.rules), None
        try:
            if size > limit:
                download = Download(window, slot.worker, size, None)
            elif (body := self._bucket.get(layout.upload(slot), limit)) is not None:
                download = Download(window, slot.worker, len(body), body)
        finally:
            if download is None:
                self._room.release()
        if download is not None:
            with self._lock:
                self._waiting.append(download)
                self._note_upload(slot)
            self._wake.set()
        return download is not None

    def _note_upload(self, slot: Slot) -> None:
        self._last_upload[slot.worker] = max(slot.window, self._last_upload.get(slot.worker, -1))
