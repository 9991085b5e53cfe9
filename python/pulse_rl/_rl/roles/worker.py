"""The worker: answers the newest window with its assigned groups."""

import logging
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

from pulse_rl._errors import PulseError
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.events import OnEvent
from pulse_rl._rl.roles.member import Member
from pulse_rl._rl.roles.policy_copy import PolicyCopy
from pulse_rl._rl.roles.uploads import Response, pack, sample_with_proofs
from pulse_rl._rl.roles.vllm_sampler import VllmSampler, api_key
from pulse_rl._rl.roles.windows import Window
from pulse_rl.integrations import Follower

# Then the worker looks for a newer window. A download or a load that has begun goes on.
_SERVER_WAIT_SECONDS = 30
_logger = logging.getLogger("pulse_rl")


class Worker:
    """With `vllm`, it samples on the server at that address. Closing `stack` stops it."""

    def __init__(
        self,
        config: Config,
        key_file: Path,
        report: OnEvent,
        stack: ExitStack,
        vllm: str | None = None,
    ) -> None:
        self._config, self._stack = config, stack
        tolerances, pooled = config.settings.tolerances, config.settings.suspension.pooled
        self._vllm = None if vllm is None else VllmSampler(vllm, tolerances, pooled)
        self._follower: Follower | None = None
        self._server_has_worked = False
        self.member = Member("worker", config, key_file, stack, self._report_version)
        self._bucket, self._feed = self.member.bucket, self.member.feed
        self._retries = self.member.retries(self._bucket.pause)
        self._report = report
        self._audit = config.settings.worker.audit
        self._answered: int | None = None
        self._unsent: tuple[Window, bytes, float] | None = None

    def run(self) -> None:
        self._retries.for_ever(self._answer)

    def work(self) -> bool:
        """Answers one window, if one waits."""
        return self._retries.once(self._answer)

    def generate(self, window: Window) -> list[list[Response]]:
        assignments = window.assignments(self.member.name)
        sampler = self.member.sampler(window)
        if self._vllm is None:
            return sample_with_proofs(sampler, assignments)
        with nullcontext() if self._server_has_worked else self.member.first_use():
            self._update_server(self._vllm.url, window)
            groups = self._vllm.sample(sampler, assignments, window.version)
        self._server_has_worked = True
        return groups

    def _update_server(self, url: str, window: Window) -> None:
        if self._follower is None:
            follower = Follower(
                self._config.stream,
                url,
                trust=self._config.trainer_key_file,
                stream_id=window.run,
                api_key=api_key(),
                in_flight="abort",  # Any request that still runs is for a window that failed.
            )
            self._follower = self._stack.enter_context(follower)
        self._follower.sync(version=window.version, timeout=_SERVER_WAIT_SECONDS)

    def _answer(self) -> bool:
        self._feed.refresh()
        self._send()
        window = self._feed.newest
        if window is None or not self._is_unanswered(window):
            return False
        began = time.monotonic()
        body = pack(window, self.generate(window), self.member.key)
        self._unsent = window, body, time.monotonic() - began
        self._send()
        return True

    def _is_unanswered(self, window: Window) -> bool:
        name = self.member.name
        if why := window.suspended.get(name):
            self._bucket.warn(f"the trainer has suspended this key: {why}; waiting")
            return False
        if name not in window.workers:
            self._bucket.warn(f"the key {name} is not in the trainer's keys.workers; waiting")
            return False
        if self._answered is None:  # An earlier run of this worker may have answered.
            taken = (
                self._bucket.size(layout.upload(layout.UploadId(window.number, name))) is not None
            )
            self._answered = window.number if taken else -1
        return window.number > self._answered

    def _report_version(self, window: Window, policy: PolicyCopy) -> None:
        digest = policy.live_digest() if self._audit else window.digest
        if digest != window.digest:
            raise PulseError(f"the model's digest is {digest}, and must be {window.digest}")
        self._report({"event": "version", "version": window.version, "digest": digest})

    def _send(self) -> None:
        """Keeps the upload through an outage, for as long as its window is open."""
        if self._unsent is None:
            return
        window, body, seconds = self._unsent
        key = layout.upload(layout.UploadId(window.number, self.member.name))
        self._feed.refresh()
        if window.number not in self._feed.open:
            _logger.warning(
                "window %d closed before its upload was sent; the trainer could raise "
                "windows.open or windows.min_seconds",
                window.number,
            )
        elif not self._bucket.create(key, body):
            _logger.warning("%s is taken: is another worker running with this key?", key)
        else:
            self._report(
                {
                    "event": "upload",
                    "window": window.number,
                    "version": window.version,
                    "rollouts": window.rules.groups * window.rules.rollouts,
                    "bytes": len(body),
                    "seconds": round(seconds, 3),
                }
            )
        self._answered, self._unsent = window.number, None
