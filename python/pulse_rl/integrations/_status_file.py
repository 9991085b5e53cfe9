"""A follower's state as JSON, with the keys and meanings of `pulse pull --status-file`."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pulse_rl import _core
from pulse_rl._errors import CancelledError, LocalIOError, PulseError
from pulse_rl._records import Arrival, VersionInfo

_logger = logging.getLogger("pulse_rl")

_REWRITE_SECONDS = 1.0


class FollowerStatus:
    """Any thread may report to it. Without a path, it writes nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._calls = 0  # Of `sync` and `run`, under way.
        self._calls_ended = threading.Event()
        self._is_stale = False
        self._state, self._ready = "starting", False
        self._served: VersionInfo | None = None  # The last one, even if it is served no longer.
        self._load: Mapping[str, Any] | None = None
        self._lag: float | None = None
        self._prepared_version: int | None = None
        self.newest_version: int | None = None
        self._checked: float | None = None
        self._load_began: float | None = None
        self._failures = 0
        self._last_error: dict[str, Any] | None = None
        if path is not None:
            try:
                _core.make_folders(path.parent)
                self._replace(path)
            except PulseError as error:
                raise type(error)(f"the status file: {error}") from None

    @contextmanager
    def during_call(self) -> Iterator[None]:
        """Rewrites the file every second, so that an old file means that nobody follows. The last
        call to end records how it did.
        """
        with self._lock:
            self._calls += 1
            if self._calls == 1 and self._path is not None:
                ended = self._calls_ended = threading.Event()
                threading.Thread(target=self._keep_fresh, args=(ended,), daemon=True).start()
        try:
            yield
        except BaseException as error:
            self._end_call(error)
            raise
        self._end_call(None)

    def saw_newest(self, version: int | None) -> None:
        if version is not None:
            self.newest_version = version

    def prepared(self, info: VersionInfo) -> None:
        with self._lock:
            self._prepared_version, self._checked = info.version, time.monotonic()

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self._lock:
            if self._ready or not self._failures:  # A load that is tried again stays "retrying".
                self._state = "executing"
            self._load_began = time.monotonic()
            self._write()
        try:
            yield
        finally:
            with self._lock:
                self._load_began = None

    def serves(self, info: VersionInfo | None, load: Mapping[str, Any] | None) -> None:
        with self._lock:
            self._ready = info is not None
            if info is None:
                self._write()
                return
            self._served, self._load, self._load_began = info, load, None
            self._lag = info.lag_seconds if isinstance(info, Arrival) else time.time() - info.time
            self._state, self._failures = "following", 0
            self._write()

    def succeeded(self) -> None:
        """The server serves the selected version."""
        with self._lock:
            if (self._state, self._ready) != ("following", True):
                self._state, self._ready, self._failures = "following", True, 0
                self._write()

    def failed(self, error: PulseError) -> None:
        if not isinstance(error, CancelledError):
            with self._lock:
                self._count(error)
                self._state = "retrying"
                self._write()

    def _end_call(self, error: BaseException | None) -> None:
        with self._lock:
            self._calls -= 1
            if self._calls:
                return
            self._calls_ended.set()
            if error is None:
                self._state = "finished"
            elif isinstance(error, CancelledError | KeyboardInterrupt):
                self._state, self._ready = "stopped", False
            else:
                last = self._last_error
                if not (self._failures and last and last["message"] == str(error)):
                    self._count(error)
                self._state, self._ready = "failed", False
            self._write()

    def _count(self, error: BaseException) -> None:
        self._failures += 1
        code = error.code if isinstance(error, PulseError) else LocalIOError.code
        self._last_error = {"code": code, "message": str(error), "time": time.time()}

    def _keep_fresh(self, ended: threading.Event) -> None:
        while not ended.wait(_REWRITE_SECONDS):
            with self._lock:
                if not ended.is_set():
                    self._write()

    def _write(self) -> None:
        if self._path is None:
            return
        try:
            self._replace(self._path)
            self._is_stale = False
        except PulseError as error:
            if not self._is_stale:
                _logger.warning("the status file is stale: %s", error)
            self._is_stale = True

    def _replace(self, path: Path) -> None:
        served, now = self._served, time.time()
        status = {
            "ready": self._ready,
            "state": self._state,
            "version": served and served.version,
            "step": served and served.step,
            "digest": served and served.digest,
            "stream_id": served and served.stream_id,
            "lag_seconds": self._lag,
            "age_seconds": served and now - served.time,
            "folder_version": self._prepared_version,
            "newest_version": self.newest_version,
            "unchecked_seconds": _seconds_since(self._checked),
            "exec_seconds": _seconds_since(self._load_began),
            "failures": self._failures,
            "last_error": self._last_error,
            "time": now,
            "pid": os.getpid(),
            "load": self._load,
        }
        # With no spaces, because probes search for "ready":true.
        line = json.dumps(status, separators=(",", ":")) + "\n"
        _core.replace_file(path, line.encode(), durable=False)


def _seconds_since(moment: float | None) -> float | None:
    return None if moment is None else time.monotonic() - moment
