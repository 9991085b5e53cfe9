"""Keeps a vLLM or SGLang server at a stream's newest version, over HTTP."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pulse_rl._errors import (
    CancelledError,
    InvalidArgumentError,
    NotFoundError,
    PulseError,
    TimedOutError,
    UnavailableError,
)
from pulse_rl._options import (
    Places,
    Selector,
    Trust,
    check_counts,
    key_files,
    locations,
    reporting,
    selector,
    wanted_id,
)
from pulse_rl._outage import follower_retries, may_pass
from pulse_rl._receive.monitor import FollowerMonitor
from pulse_rl._receive.puller import Puller
from pulse_rl._records import PathLike, VersionInfo
from pulse_rl._retries import Retries
from pulse_rl.integrations._deliveries import (
    AdapterDelivery,
    Delivery,
    FolderDelivery,
    PauseNeededError,
    PluginDelivery,
    PluginOrFolderDelivery,
    same_version,
)
from pulse_rl.integrations._managed_server import ManagedServer, ServerBusyError
from pulse_rl.integrations._servers import Client, EngineError, InFlight, Server
from pulse_rl.integrations._status_file import FollowerStatus

# The longest that a silent store keeps the follower from checking the server. It is long enough for
# the store's own retries of a refused request to end, so that the error names the refusal.
_STORE_SECONDS = 15.0
# However short a timeout is, the server and the store each have this long to answer.
_LEAST_SECONDS = 2.0
_LOCK_POLL_SECONDS = 0.05


class Follower:
    """Pauses a server, loads a version, sets it as the weight version and resumes.

    Downloads go on while the server serves. A server whose weights are not known to be one whole
    version stays paused: a new or restarted one, and one whose update failed on any rank.

    Args:
        stream: A folder, s3://bucket/prefix or an http(s) address. Given a list of replicas, it
            reads the first that works and is up to date.
        server: The server's address, such as http://127.0.0.1:8000.
        folder: Where to pull each version, for an unmodified server to reload. Without it or
            `adapter`, the server must have PULSE's plugin, which reads the stream itself and
            patches the weights in place.
        server_folder: That folder's path as the server sees it, if it differs.
        server_model: A copy of the checkpoint that the server started on, if this machine lacks
            the server's own. Without the plugin, a version is served only if it fits that model.
        adapter: For a stream of LoRA adapters, the name that requests ask for. Without `folder`,
            the server reads the adapter from this user's cache folder.
        mirror: With the plugin, a folder on the server's machine for its copy of the weights, in
            place of memory.
        trust: Files of public keys. If given, only what one of them signed is accepted.
        stream_id: If given, only this stream is accepted.
        accept_new_stream: Start again from a stream that was recreated.
        seed: A copy of some version or of the base model, to start from in place of an anchor.
        skip_non_finite: Pass over versions that have NaN or infinite weights.
        in_flight: What a pause does to running requests. "keep" computes them again under the new
            weights, "keep-kv" goes on from their keys and values if the server has no prefix
            cache, "wait" (vLLM only) lets them finish, and "abort" ends them.
        api_key: The server's --api-key, if it has one.
        admin_key: SGLang's --admin-api-key, which it requires.
        on_change: Called with the version each time the server starts to serve one, and with None
            each time it stops being known to.
        status_file: Holds JSON for a readiness probe, as that of `pulse pull` does.
        report_to, name, metrics: As for `Subscriber`.
        poll: Seconds between looks at the stream and the server.
        request_timeout: Seconds that the server may take over one request, such as a reload.
        threads: For decoding. 0 is one for each core, up to 16.
    """

    def __init__(
        self,
        stream: Places,
        server: str,
        *,
        folder: PathLike | None = None,
        server_folder: PathLike | None = None,
        server_model: PathLike | None = None,
        adapter: str | None = None,
        mirror: PathLike | None = None,
        trust: Trust = None,
        stream_id: str | None = None,
        accept_new_stream: bool = False,
        seed: PathLike | None = None,
        skip_non_finite: bool = False,
        in_flight: InFlight = "keep",
        api_key: str | None = None,
        admin_key: str | None = None,
        on_change: Callable[[VersionInfo | None], None] | None = None,
        status_file: PathLike | None = None,
        report_to: PathLike | None = None,
        name: str | None = None,
        metrics: PathLike | None = None,
        poll: float = 0.5,
        request_timeout: float = 1800.0,
        threads: int = 0,
    ) -> None:
        check_counts(threads=threads)
        if not (0 < poll <= threading.TIMEOUT_MAX and 0 < request_timeout <= threading.TIMEOUT_MAX):
            raise InvalidArgumentError("poll and request_timeout must be positive and finite")
        if in_flight not in get_args(InFlight):
            choices = ", ".join(get_args(InFlight))
            raise InvalidArgumentError(f"in_flight is one of {choices}, not {in_flight!r}")
        if folder is None and server_folder is not None:
            raise InvalidArgumentError("server_folder needs a folder")
        if server_model is not None and not Path(server_model, "config.json").is_file():
            raise InvalidArgumentError(f"server_model: {server_model} has no config.json")
        if mirror is not None and (folder is not None or adapter is not None):
            raise InvalidArgumentError("a mirror is the plugin's, so it takes no folder or adapter")
        if folder is not None:
            _check_folder(folder, status_file)
        self._client = Client(server, request_timeout, api_key, admin_key)
        keys = [_absolute(file) for file in key_files(trust)] or None
        open_puller = partial(
            Puller,
            stream,
            trust=keys,
            stream_id=stream_id,
            accept_new_stream=accept_new_stream,
            seed=seed,
            skip_non_finite=skip_non_finite,
            threads=threads,
        )
        model = None if server_model is None else _absolute(server_model)
        self._delivery: Delivery
        if adapter is not None:
            self._delivery = AdapterDelivery(
                open_puller, adapter, folder, server_folder, model, self._client.url, in_flight
            )
        elif folder is not None:
            self._delivery = FolderDelivery(open_puller, folder, server_folder, model)
        else:
            places = [_absolute(place) for place in locations(stream)]
            source = {
                "stream": places[0] if len(places) == 1 else places,
                "trust": keys,
                "stream_id": wanted_id(stream_id),
                "mirror": mirror and _absolute(mirror),
                "seed": seed and _absolute(seed),
                "threads": threads,
            }
            plugin = PluginDelivery(source, accept_new_stream, skip_non_finite)
            self._delivery = PluginOrFolderDelivery(plugin, open_puller, model)
        self._status = FollowerStatus(None if status_file is None else Path(status_file).absolute())
        self._monitor = FollowerMonitor(
            stream, reporting(report_to, name, metrics), self._client.url
        )
        self._on_change = on_change
        self._server = ManagedServer(self._client, self._delivery, in_flight, self._announce)
        self._poll = poll
        self._closed = threading.Event()
        self._lock = threading.RLock()  # Over the server and the delivery.
        self._has_worked = False  # Whether a version has been prepared.
        self._store_is_down = False  # At the last try.

    @property
    def version(self) -> int | None:
        """The version that the server was serving at the last look, or None. It never blocks."""
        served = self._server.served
        return None if served is None else served.version

    @property
    def last_load(self) -> dict[str, Any] | None:
        """The last update's `pause_seconds`, and whether the plugin `checked` the live weights.
        With the plugin, it also counts what the ranks wrote.
        """
        return self._server.last_load

    def sync(
        self,
        *,
        version: int | None = None,
        step: int | None = None,
        pin: str | None = None,
        timeout: float | None = None,
    ) -> VersionInfo:
        """Brings the server to the chosen version, by default the newest, or raises why not.

        Waits up to `timeout` seconds for the version to appear, for an outage of the store to
        pass, and for the server to answer and to be awake; then raises TimedOutError. A download
        or a load that is under way goes on past it. A load that fails is not tried again.
        """
        return self._sync(selector(version, step, pin), timeout, patience=math.inf)

    def run(
        self, *, version: int | None = None, step: int | None = None, pin: str | None = None
    ) -> None:
        """Keeps the server at the chosen version, by default the newest, until `close`. A pin that
        moves is followed.

        Failures of the store or the server are logged and tried again. Those that need a person
        are raised: a recreated stream, and at the start a bad signature or refused credentials.
        """
        wanted = selector(version, step, pin)

        def should_retry(error: PulseError) -> bool:
            return isinstance(error, EngineError) or follower_retries(error, self._has_worked)

        retries = Retries(self._poll, should_retry, self._wait, is_awaited=_is_awaited)
        try:
            with self._status.during_call():
                try:
                    retries.for_ever(partial(self._update, wanted))
                except PulseError:
                    self._sleep(0)  # Closing may fail a call in any way, but is no failure.
                    raise
        except CancelledError:
            if not self._closed.is_set():
                raise

    def invalidate(self) -> None:
        """Says that the server lost or reloaded its weights, so that it is paused and loaded."""
        with self._lock:
            self._server.forget_version()

    def close(self) -> None:
        """Ends `run` or `sync` in another thread, once any update under way has ended. The server
        is left as it is: serving a whole version, or paused.
        """
        self._closed.set()
        self._delivery.close()
        self._monitor.close()

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sync(self, wanted: Selector, timeout: float | None, patience: float) -> VersionInfo:
        """Gives up on the store once it has been down for `patience` seconds."""
        check_counts(timeout=timeout)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        store_deadline = time.monotonic() + patience

        def should_retry(error: PulseError) -> bool:
            nonlocal store_deadline
            store_is_down = self._store_is_down and may_pass(error, self._has_worked)
            server_is_down = isinstance(error, EngineError) and not self._server.answers
            if not (store_is_down or server_is_down or _is_awaited(error)):
                return False
            now = time.monotonic()
            if now >= deadline:
                raise TimedOutError(f"gave up after {timeout} s: {error}") from error
            if not store_is_down:
                store_deadline = now + patience
            return now < store_deadline

        def wait(seconds: float) -> None:
            self._wait(min(seconds, min(deadline, store_deadline) - time.monotonic()), deadline)

        retries = Retries(self._poll, should_retry, wait, is_awaited=_is_awaited)
        with self._status.during_call():
            return retries.until_done(lambda: self._update(wanted, deadline, store_deadline))

    def _update(
        self, wanted: Selector, deadline: float = math.inf, store_deadline: float = math.inf
    ) -> VersionInfo:
        """One try. A silent server ends it by `deadline`, and a silent store by the earlier one."""
        with self._locked(deadline):
            self._sleep(0)
            self._monitor.follows(wanted[2])
            try:
                server = self._check_server(deadline)
                self._server.check_settings(server)
                try:
                    info = self._prepare(server, wanted, min(deadline, store_deadline))
                except PauseNeededError:
                    server = self._server.stop_serving()
                    info = self._prepare(server, wanted, min(deadline, store_deadline))
                if not same_version(self._server.served, info):
                    self._monitor.received(info)
                    with self._status.loading():
                        self._server.switch_to(info)
            except PulseError as error:
                self._status.failed(error)
                self._monitor.failed(error)
                raise
            self._status.succeeded()
            self._monitor.checked(self._status.newest_version)
            return info

    def _prepare(self, server: Server, wanted: Selector, deadline: float) -> VersionInfo:
        timeout = min(max(deadline - time.monotonic(), _LEAST_SECONDS), _STORE_SECONDS)
        try:
            info = self._delivery.prepare(server, wanted, self._server.served, timeout)
        except PulseError as error:
            self._store_is_down = may_pass(error, self._has_worked)
            raise
        finally:
            with suppress(InvalidArgumentError):  # Another thread has closed the delivery.
                self._status.saw_newest(self._delivery.newest_version)
        self._has_worked, self._store_is_down = True, False
        self._status.prepared(info)
        return info

    def _announce(self, info: VersionInfo | None) -> None:
        self._status.serves(info, self.last_load)
        self._monitor.serves(info)
        if self._on_change is not None:
            self._on_change(info)

    def _wait(self, seconds: float, deadline: float = math.inf) -> None:
        """Leaves the store alone, but checks the server at each poll, in case it restarts."""
        end = time.monotonic() + seconds
        # A server that is down is tried at each poll, so that it is loaded as soon as it is back.
        while self._server.answers and end - time.monotonic() > self._poll:
            self._sleep(self._poll)
            with suppress(PulseError), self._locked(deadline):  # The next update reports it.
                self._check_server(deadline)
        self._sleep(min(max(end - time.monotonic(), 0), self._poll))

    def _check_server(self, deadline: float) -> Server:
        with self._client.looking_within(max(deadline - time.monotonic(), _LEAST_SECONDS)):
            return self._server.check()

    @contextmanager
    def _locked(self, deadline: float) -> Iterator[None]:
        while not self._lock.acquire(timeout=_LOCK_POLL_SECONDS):
            if self._store_is_down and time.monotonic() >= deadline:
                raise UnavailableError("another thread is waiting for the store")
        try:
            yield
        finally:
            self._lock.release()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise CancelledError("the follower was closed")


def _is_awaited(error: PulseError) -> bool:
    return isinstance(error, NotFoundError | ServerBusyError)


def _check_folder(folder: PathLike, status_file: PathLike | None) -> None:
    if not os.fspath(folder):
        raise InvalidArgumentError("the folder's name is empty")
    if status_file and Path(status_file).resolve().is_relative_to(Path(folder).resolve()):
        raise InvalidArgumentError(
            f"the status file {status_file} is inside the pulled folder, which each version "
            "replaces; put it elsewhere"
        )


def _absolute(path: PathLike) -> str:
    """The server's working folder is not this process's. A URL is left as it is."""
    location = os.fspath(path)
    return location if "://" in location else str(Path(location).absolute())
