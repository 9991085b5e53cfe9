"""The figures that an adapter gives to its framework's logger."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from pulse_rl._publish.publisher import Receipt
from pulse_rl.integrations._kit.serving import Servers


class SyncMetrics:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._last: Receipt | None = None
        self._began = 0.0  # The start of the last sync, in Unix seconds like a commit's time.
        self._uploading: deque[tuple[Receipt, float]] = deque()  # Each with the start of its sync.
        self._served: int | None = None  # The last version that was waited for on the servers.
        self._held_seconds = 0.0
        self._lag_seconds: float | None = None

    @contextmanager
    def holding(self, is_new_sync: bool) -> Iterator[None]:
        """Around each call that keeps the trainer from training."""
        before, start = 0.0 if is_new_sync else self._held_seconds, time.monotonic()
        try:
            yield
        finally:
            self._held_seconds = before + time.monotonic() - start

    def published(self, receipt: Receipt, began: float) -> None:
        self._last, self._began = receipt, began
        self._uploading.append((receipt, began))
        self._note_commits()

    def served(self, version: int) -> None:
        if self._served != version:
            self._note_commits()
            self._served, self._lag_seconds = version, time.time() - self._began

    def read(self) -> dict[str, float]:
        if self._last is None:
            return {}
        self._note_commits()
        info = self._last.info
        figures = {
            "version": info.version,
            "bytes": info.bytes,
            "share_changed": info.share_changed,
            "held_seconds": self._held_seconds,
            "lag_seconds": self._lag_seconds,
            "lag_versions": self._lag_versions(info.version),
        }
        return {f"pulse/{name}": value for name, value in figures.items() if value is not None}

    def _lag_versions(self, newest: int) -> int | None:
        if not self._servers:
            return len(self._uploading)
        oldest = newest if self._served == newest else self._servers.oldest_version()
        return None if oldest is None else newest - oldest

    def _note_commits(self) -> None:
        while self._uploading and self._uploading[0][0].done():
            receipt, began = self._uploading.popleft()
            if committed := receipt.info.time:  # A version that failed has no time.
                self._lag_seconds = committed - began
