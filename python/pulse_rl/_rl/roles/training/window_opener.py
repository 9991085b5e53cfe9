"""Publishes the trainer's weights and opens its windows, in the background."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pulse_rl
from pulse_rl import _core
from pulse_rl._errors import (
    CorruptError,
    DeniedError,
    InvalidArgumentError,
    PulseError,
    TimedOutError,
    UntrustedError,
)
from pulse_rl._outage import may_pass
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.background import Background
from pulse_rl._rl.roles.bucket import in_parallel
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.records import sign
from pulse_rl._rl.roles.settings import MAX_WORKERS
from pulse_rl._rl.roles.training.standings import Standings
from pulse_rl._rl.roles.training.trained_model import TrainedModel
from pulse_rl._rl.roles.windows import Rules, Window

_logger = logging.getLogger("pulse_rl")


class WindowOpener:
    """Opens one window at a time, so on a slow store some steps are never published.

    `earlier` has the windows that were open before a restart. `on_open` is given each new window,
    and the bytes of weights that were sent for it.
    """

    def __init__(
        self,
        config: Config,
        key_file: Path,
        background: Background,
        model: TrainedModel,
        rules: Rules,
        earlier: dict[int, Window],
        standings: Standings,
        on_open: Callable[[Window, int], None],
    ) -> None:
        self._config, self._model, self._rules, self._on_open = config, model, rules, on_open
        self._key = _core.SigningKey.load(key_file)
        self._standings = standings
        self.validators = config.public_keys("validators")
        self._bucket, self._wake = background.bucket, background.wake
        self._start, self._start_cleaning = background.executor(), background.executor()
        self._job: Future[Any] | None = None
        self._cleaning: Future[Any] | None = None
        self._version: pulse_rl.VersionInfo | None = None
        self._unreported_bytes = 0
        self.open = earlier  # Replaced and never changed, so threads may read it.
        self.opened_at = time.monotonic()
        self.weights_free = threading.Event()  # While it is clear, the weights must not change.
        self.weights_free.set()

    @property
    def newest(self) -> Window:
        return self.open[max(self.open)]

    @property
    def busy(self) -> bool:
        return self._job is not None and not self._job.done()

    def publish_now(self, step: int) -> str:
        """Returns the run's id."""
        while not self._commit(self._encode(step, anchor=False)):
            self._bucket.pause()
        assert self._version is not None
        return self._version.stream_id

    def open_now(self) -> None:
        number = self.newest.number + 1 if self.open else 0
        while True:
            window, key = self._new_window(number), layout.window(number)
            if self._bucket.retry(partial(self._bucket.create, key, sign(window, self._key))):
                break
            # If there are two trainers, the stream fences one of them at its next version.
            _logger.warning("%s is taken: is another trainer running?", key)
            number += 1
        self._on_open(window, self._unreported_bytes)
        still_open = {n: w for n, w in self.open.items() if n >= window.oldest_open}
        self.open = still_open | {number: window}
        self.opened_at, self._unreported_bytes = time.monotonic(), 0
        if self._cleaning is None or self._cleaning.done():
            clean = partial(self._delete_before, number + 1 - self._config.settings.windows.keep)
            self._cleaning = self._start_cleaning(partial(self._bucket.retry, clean))

    def open_soon(self, step: int, anchor: bool = False) -> None:
        """First publishes the weights, unless those of this step are out already."""
        if not anchor and self._version is not None and self._version.step == step:
            self._job = self._start(self.open_now)
        elif self._model.is_sharded:  # Its ranks take one call at a time.
            receipt = self._encode(step, anchor)
            self._job = self._start(lambda: self._open_after(receipt))
        else:
            self.weights_free.clear()
            self._job = self._start(lambda: self._open_after(self._encode(step, anchor)))
        self._job.add_done_callback(lambda _: self._wake.set())

    def workers(self) -> tuple[str, ...]:
        """Those that may have work. A key file that is bad, or half copied, costs only its own."""
        workers: set[str] = set()
        try:
            files = self._config.key_files("workers")
        except InvalidArgumentError as error:
            self._bucket.warn(f"{error}; the workers stay as they were")
            files, workers = [], set(self.newest.workers if self.open else ())
        for file in files:
            try:
                workers.update(self._config.keys_in("workers", file))
            except InvalidArgumentError as error:
                self._bucket.warn(str(error))
        workers -= self._standings.suspended().keys()
        if len(workers) > MAX_WORKERS:
            self._bucket.warn(f"keys.workers has {len(workers)} keys; only {MAX_WORKERS} get work")
        return tuple(sorted(workers)[:MAX_WORKERS])

    def _new_window(self, number: int) -> Window:
        assert self._version is not None
        oldest = number
        if self.open and self.newest.rules == self._rules:
            oldest = max(self.newest.oldest_open, number + 1 - self._config.settings.windows.open)
        return Window(
            run=self._version.stream_id,
            number=number,
            oldest_open=oldest,
            version=self._version.version,
            digest=self._version.digest,
            step=self._version.step,
            workers=self.workers(),
            validators=self.validators,
            nonce=secrets.token_hex(16),
            rules=self._rules,
            suspended=dict(list(self._standings.suspended().items())[:MAX_WORKERS]),
        )

    def _open_after(self, receipt: pulse_rl.Receipt | None) -> None:
        if self._commit(receipt):
            self.open_now()

    def _encode(self, step: int, anchor: bool) -> pulse_rl.Receipt | None:
        try:
            with self._tried_again_later():
                return self._model.publish(step, anchor)
        finally:
            self.weights_free.set()
        return None

    def _commit(self, receipt: pulse_rl.Receipt | None) -> bool:
        if receipt is None:
            return False
        with self._tried_again_later():
            while not receipt.done():
                self._bucket.check_open()
                with suppress(TimedOutError):
                    receipt.wait(0.1)
            self._version = receipt.wait()
            self._unreported_bytes += self._version.bytes
            return True
        return False

    @contextmanager
    def _tried_again_later(self) -> Iterator[None]:
        """The publisher waits out the store by itself. This is for a lost race, or a local disk."""
        try:
            yield
        except PulseError as error:
            if not may_pass(error, has_worked=self._version is not None):
                raise
            self._bucket.warn(f"cannot publish: {error}; trying again")

    def _delete_before(self, first_kept: int) -> None:
        """Deletes each old window last, since only it says whose uploads there are."""
        if first_kept <= 0:
            return
        for number in layout.window_numbers(self._bucket.keys(layout.WINDOWS)):
            if number >= first_kept:
                break
            with suppress(CorruptError, UntrustedError):
                window = self._bucket.read(Window, layout.window(number), [self._key.public_key()])
                upload_ids = window.upload_ids() if window else []
                list(in_parallel(self._delete, map(layout.upload, upload_ids)))
            self._delete(layout.window(number))

    def _delete(self, key: str) -> None:
        try:
            self._bucket.remove(key)
        except (DeniedError, OSError) as error:  # Such as a worker's folder under another user.
            _logger.warning("%s; leaving it", error)
