"""Keeps a vLLM or SGLang server at a stream's newest version, over HTTP."""

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

from pulse_rl._errors import (
    CancelledError,
    CorruptError,
    InvalidArgumentError,
    LocalIOError,
    NotFoundError,
    PulseError,
    TimedOutError,
    UnavailableError,
    WrongBaseError,
)
from pulse_rl._options import Trust, check_counts, key_files, wanted_id
from pulse_rl._receive.puller import Puller
from pulse_rl._records import PathLike, VersionInfo
from pulse_rl.integrations._deliveries import Delivery, FolderDelivery, PluginDelivery, same_version
from pulse_rl.integrations._servers import (
    Client,
    EngineError,
    InFlight,
    RestartNeededError,
    Server,
    ServerState,
    identify,
)

_logger = logging.getLogger("pulse_rl")

# The server's weight version whenever its weights are not known to be one version of the stream.
NOT_READY = "pulse:not-ready"
# Kept in the server, so that it outlasts this follower and ends with a restart.
NEEDS_RESTART = "pulse:needs-restart"

_MAY_PASS = (
    EngineError,
    UnavailableError,
    TimedOutError,
    CorruptError,
    WrongBaseError,
    LocalIOError,
)
_LONGEST_RETRY_SECONDS = 10.0


class _ServerBusyError(EngineError):
    """Someone else has paused the server, or put it to sleep."""


class Follower:
    """Pauses a server, loads a version, sets it as the weight version and resumes.

    Downloads go on while the server serves. A server whose weights are not known to be one whole
    version stays paused: a new or restarted one, and one whose update failed on any rank.

    Args:
        stream: A folder, s3://bucket/prefix or an http(s) address.
        server: The server's address, such as http://127.0.0.1:8000.
        folder: Where to pull each version, for an unmodified server to reload. Without it the
            server must be vLLM with the weight-transfer backend "pulse", whose workers read the
            stream themselves and patch their weights in place.
        server_folder: That folder's path as the server sees it, if it differs.
        mirror: Without `folder`, a folder on the server's machine for the workers' copies of the
            weights, in place of memory.
        trust: Files of public keys. If given, only what one of them signed is accepted.
        stream_id: If given, only this stream is accepted.
        accept_new_stream: Start again from a stream that was recreated.
        seed: A local checkpoint of some version, to start from in place of an anchor.
        in_flight: What a pause does to running requests. "keep" goes on with them under the new
            weights, "wait" (vLLM only) lets them finish, and "abort" ends them.
        api_key: The server's --api-key, if it has one.
        admin_key: SGLang's --admin-api-key, which it requires.
        on_change: Called with the version each time the server starts to serve one, and with None
            each time it stops being known to.
        poll: Seconds between looks at the stream and the server.
        request_timeout: Seconds that the server may take over one request, such as a reload.
        threads: For decoding. 0 is one for each core, up to 16.
    """

    def __init__(
        self,
        stream: PathLike,
        server: str,
        *,
        folder: PathLike | None = None,
        server_folder: PathLike | None = None,
        mirror: PathLike | None = None,
        trust: Trust = None,
        stream_id: str | None = None,
        accept_new_stream: bool = False,
        seed: PathLike | None = None,
        in_flight: InFlight = "keep",
        api_key: str | None = None,
        admin_key: str | None = None,
        on_change: Callable[[VersionInfo | None], None] | None = None,
        poll: float = 0.5,
        request_timeout: float = 1800.0,
        threads: int = 0,
    ) -> None:
        check_counts(threads=threads)
        if not (0 < poll <= threading.TIMEOUT_MAX and 0 < request_timeout <= threading.TIMEOUT_MAX):
            raise InvalidArgumentError("poll and request_timeout must be positive and finite")
        if in_flight not in get_args(InFlight):
            raise InvalidArgumentError(f"in_flight is keep, wait or abort, not {in_flight!r}")
        if folder is None and server_folder is not None:
            raise InvalidArgumentError("server_folder needs a folder")
        if folder is not None and mirror is not None:
            raise InvalidArgumentError("a follower has a folder or a mirror, not both")
        self._client = Client(server, request_timeout, api_key, admin_key)
        keys = [_absolute(file) for file in key_files(trust)] or None
        self._delivery: Delivery
        if folder is None:
            location = os.fspath(stream)
            source = {
                "stream": location if "://" in location else _absolute(location),
                "trust": keys,
                "stream_id": wanted_id(stream_id),
                "mirror": mirror and _absolute(mirror),
                "seed": seed and _absolute(seed),
                "threads": threads,
            }
            self._delivery = PluginDelivery(source, accept_new_stream)
        else:
            open_puller = partial(
                Puller,
                stream,
                folder,
                trust=keys,
                stream_id=stream_id,
                accept_new_stream=accept_new_stream,
                seed=seed,
                threads=threads,
            )
            self._delivery = FolderDelivery(open_puller, folder, server_folder)
        self._in_flight = in_flight
        self._on_change = on_change
        self._poll = poll
        self._closed = threading.Event()
        self._turn_lock = threading.RLock()
        self._server: Server | None = None
        self._held: VersionInfo | None = None
        self._epoch: object = None  # The server's, when it was given what it holds.
        self._met = False  # Whether this follower has ever paused the server.
        self._pausing = False  # Whether a pause, if there is one, is this follower's.

    @property
    def version(self) -> int | None:
        """The version that the server was serving at the last look, or None. It never blocks."""
        held = self._held
        return None if held is None else held.version

    def sync(self, *, version: int | None = None, timeout: float | None = None) -> VersionInfo:
        """Brings the server to `version`, by default the newest, or raises why it could not.

        Waits up to `timeout` seconds for the version to appear, and for the server to answer and
        to be awake; then raises TimedOutError. A load that fails is not tried again.
        """
        check_counts(version=version, timeout=timeout)
        deadline = None if timeout is None else time.monotonic() + timeout
        reported = None
        while True:
            try:
                return self._turn(version)
            except (NotFoundError, EngineError) as error:
                waiting = isinstance(error, NotFoundError | _ServerBusyError) or not self._server
                if not waiting:
                    raise
                if deadline is not None and time.monotonic() >= deadline:
                    raise TimedOutError(f"gave up after {timeout} s: {error}") from error
                reported = _report(error, reported)
            self._sleep(self._poll)

    def run(self, *, version: int | None = None) -> None:
        """Follows the newest version, or keeps the server at `version`, until `close`.

        Failures of the store or the server are logged and tried again. Those that need a person,
        such as a bad signature or refused credentials, are raised.
        """
        check_counts(version=version)
        delay, reported = self._poll, None
        while not self._closed.is_set():
            try:
                self._turn(version)
                delay, reported = self._poll, None
            except (NotFoundError, _ServerBusyError, RestartNeededError) as error:
                delay, reported = self._poll, _report(error, reported)
            except _MAY_PASS as error:
                # A server that comes back serves its first weights until it is noticed.
                slower = min(2 * delay, _LONGEST_RETRY_SECONDS) if self._server else 0.0
                delay, reported = max(self._poll, slower), _report(error, reported)
            except PulseError:
                if not self._closed.is_set():
                    raise
            self._closed.wait(delay)

    def invalidate(self) -> None:
        """Says that the server lost or reloaded its weights, so that it is paused and loaded."""
        with self._turn_lock:
            self._set_held(None)

    def close(self) -> None:
        """Ends `run` or `sync` in another thread, once any update under way has ended. The server
        is left as it is: serving a whole version, or paused.
        """
        self._closed.set()
        self._delivery.close()

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise CancelledError("the follower was closed")

    def _turn(self, version: int | None) -> VersionInfo:
        with self._turn_lock:
            self._sleep(0)
            server = self._watch()
            info = self._delivery.prepare(server, version, self._held)
            if not same_version(self._held, info):
                self._switch(self._watch(), info)
            return info

    def _watch(self) -> Server:
        """Looks at the server, and pauses it unless it still holds what it was given."""
        try:
            server = self._server = self._server or identify(self._client)
            self._delivery.check(server)
            state = server.state()
        except PulseError:
            self._server = None
            self._set_held(None)
            raise
        held = self._held
        if held is not None and (state.label, state.epoch) != (str(held.version), self._epoch):
            _logger.warning("%s has restarted, slept or loaded other weights", self._client.url)
            self._set_held(None)
        self._pausing &= state.paused
        if state.label == NEEDS_RESTART:
            if not state.paused:
                self._pause(server)
            raise RestartNeededError(f"a load has spoiled {self._client.url}; restart the server")
        if state.asleep or (state.paused and not self._may_take_over(state)):
            self._set_held(None)
            raise _ServerBusyError(f"{self._client.url} is starting, asleep or paused by another")
        if self._held is None and not (self._pausing and state.label == NOT_READY):
            server.set_label(NOT_READY)
            self._pause(server)
        return server

    def _may_take_over(self, state: ServerState) -> bool:
        """Whether a pause is this follower's, or was left by one before it."""
        return (
            self._pausing or state.label == NOT_READY or (state.label.isdigit() and not self._met)
        )

    def _pause(self, server: Server) -> None:
        self._met = self._pausing = True  # First, because the reply may be lost.
        server.pause(self._in_flight)

    def _switch(self, server: Server, info: VersionInfo) -> None:
        began = time.monotonic()
        try:
            self._pause(server)
            server.set_label(NOT_READY)
            self._delivery.load(server, info)
            server.clear_cache()
            state = server.state()
            if not state.paused or state.asleep or state.label != NOT_READY:
                raise EngineError(f"{self._client.url} was restarted or resumed during the update")
            server.set_label(str(info.version))
            server.resume()
        except BaseException as error:
            self._set_held(None)
            if isinstance(error, RestartNeededError):
                server.set_label(NEEDS_RESTART)
            raise
        self._pausing = False
        self._epoch = state.epoch
        _logger.info(
            "%s serves version %d (step %d), after a pause of %.3f s",
            *(self._client.url, info.version, info.step, time.monotonic() - began),
        )
        self._set_held(info)

    def _set_held(self, info: VersionInfo | None) -> None:
        changed = info is not self._held
        self._held = info
        if changed and self._on_change is not None:
            self._on_change(info)


def _absolute(path: PathLike) -> str:
    """The server's working folder is not this process's."""
    return str(Path(path).absolute())


def _report(error: PulseError, previous: str | None) -> str:
    if str(error) != previous:
        expected = isinstance(error, NotFoundError | _ServerBusyError)
        _logger.log(logging.INFO if expected else logging.WARNING, "waiting: %s", error)
    return str(error)
