"""Publishes the trainer's weights and opens its windows, in the background."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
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
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.background import Background
from pulse_rl._rl.roles.bucket import in_parallel
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.records import sign
from pulse_rl._rl.roles.settings import MAX_WORKERS
from pulse_rl._rl.roles.training.standings import Standings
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
        policy: Policy,
        rules: Rules,
        earlier: dict[int, Window],
        standings: Standings,
        on_open: Callable[[Window, int], None],
    ) -> None:
        self._config, self._policy, self._rules, self._on_open = config, policy, rules, on_open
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
        self._publisher = pulse_rl.Publisher(
            config.stream,
            key=key_file,
            dtype=None if rules.weights == "fp32" else "auto",
            side_files=[policy.tokenizer, policy.processor_files],
            retention=pulse_rl.Retention(versions=config.settings.windows.keep, anchors=2),
            collect_garbage=True,
            skip_in_outage=True,  # So that a role can be stopped while the store is down.
        )

    @property
    def newest(self) -> Window:
        return self.open[max(self.open)]

    @property
    def busy(self) -> bool:
        return self._job is not None and not self._job.done()

    def publish_now(self, step: int) -> str:
        """Returns the run's id."""
        while not self._publish(step):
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
        is_new = anchor or self._version is None or self._version.step != step
        if is_new:
            self.weights_free.clear()

        def job() -> None:
            if not is_new or self._publish(step, anchor):
                self.open_now()

        self._job = self._start(job)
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

    def close(self) -> None:
        # As after Ctrl-C: an upload that is cut off is harmless, and the store may be down.
        self._publisher.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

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

    def _publish(self, step: int, anchor: bool = False) -> bool:
        try:
            try:
                receipt = self._publisher.publish(self._policy.stored, step=step, anchor=anchor)
            finally:
                self.weights_free.set()
            if receipt is None:
                return False
            while not receipt.done():
                self._bucket.check_open()
                with suppress(TimedOutError):
                    receipt.wait(0.1)
            self._version = receipt.wait()
        except PulseError as error:
            # The publisher waits out the store by itself. This is a lost race, or a local disk.
            if not may_pass(error, has_worked=self._version is not None):
                raise
            self._bucket.warn(f"cannot publish: {error}; trying again")
            return False
        self._unreported_bytes += self._version.bytes
        return True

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
