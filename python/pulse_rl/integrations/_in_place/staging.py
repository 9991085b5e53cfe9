"""Gets versions from the host's service on a thread, while the rank goes on serving."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from pulse_rl import _core
from pulse_rl._errors import (
    CancelledError,
    InvalidArgumentError,
    LocalIOError,
    TimedOutError,
    UnavailableError,
)
from pulse_rl.integrations._in_place import host
from pulse_rl.integrations._in_place.writer import RankWriter, Target

_Found = TypeVar("_Found")

# The caller has seen the version, but this machine's view of the store may lag.
_APPEAR_SECONDS = 60.0
# A service that dies is started again, but one that keeps dying is reported.
_CONNECTIONS = 3


@dataclass(frozen=True)
class Wanted:
    version: int
    digest: str | None = None
    or_later: bool = False
    held: _core.HostVersion | None = None
    needs_no_mirror: bool = False
    target: Target | None = None  # Where the changes to `held` go.


@dataclass(frozen=True)
class Staged:
    client: _core.HostClient
    update: _core.SliceUpdate
    # What the update was prepared for, which must outlive it. None if every slice comes whole.
    target: Target | None

    @property
    def reads_host(self) -> bool:
        """Whether writing it needs the host to have stayed at this version."""
        return (
            self.target is None or not self.target.is_complete or bool(self.update.whole_slices())
        )


class Stager:
    """Each job takes the place of those before it, and runs after they have ended."""

    def __init__(self, source: host.Source, logger: logging.Logger) -> None:
        self.source = source
        self._logger = logger
        self._client: _core.HostClient | None = None
        self._wish: tuple[_core.HostDescription, RankWriter, list[int]] | None = None
        self._newest_job = 0
        self._outage: tuple[int, str] | None = None  # The job that it held up, and its cause.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="pulse-stage")

    def submit(
        self,
        version: int,
        request: Callable[[_core.HostClient], _Found | None],
        *,
        patient: bool = True,
    ) -> Future[_Found]:
        """A job that repeats `request`, which gives None while the version is absent. If
        `patient`, it waits out an outage.
        """
        if not isinstance(version, int) or version < 0:
            raise InvalidArgumentError(f"version must be a number, not {version!r}")
        return self._thread.submit(self._ask, self._new_job(), version, request, patient)

    def describe(self, version: int, *, patient: bool) -> Future[_core.HostDescription]:
        return self.submit(version, lambda client: client.describe(version), patient=patient)

    def want(self, version: _core.HostDescription, writer: RankWriter, of_peers: list[int]) -> None:
        """With the tensors of the other ranks on this host, so that a mirror is made only once."""
        self._wish = version, writer, of_peers
        self.submit(0, self._send_wish, patient=False).result()

    def start(self, wanted: Wanted) -> Future[Staged]:
        """The result is valid until the next job."""
        return self.submit(wanted.version, lambda client: self.stage(client, wanted))

    @property
    def outage(self) -> str | None:
        """Why the store has held up the newest job, if it has."""
        job, cause = self._outage or (None, None)
        return cause if job == self._newest_job else None

    def release(self) -> bool:
        """Lets the host move on. Returns whether it had kept the version until now."""
        return self._client is not None and self._client.release()

    def close(self, *, may_come_back: bool) -> None:
        self._new_job()
        if self._client is not None:
            self._client.close(may_come_back)
        self._thread.shutdown(cancel_futures=True)
        self._client = None

    def _new_job(self) -> int:
        self._newest_job += 1
        return self._newest_job

    def _ask(
        self,
        job: int,
        version: int,
        request: Callable[[_core.HostClient], _Found | None],
        patient: bool,
    ) -> _Found:
        absent_since, connections = time.monotonic(), 0
        while job == self._newest_job:
            try:
                if self._client is None or not self._client.is_connected():
                    connections += 1
                    self._client = None  # First, to unmap the mirror of a service that has died.
                    self._client = host.connect(self.source)
                    self._send_wish(self._client)
                    continue
                if (found := request(self._client)) is not None:
                    return found
            except UnavailableError as error:
                if not patient:
                    raise
                self._outage, absent_since = (job, str(error)), time.monotonic()
            except LocalIOError:
                has_died = self._client is not None and not self._client.is_connected()
                if not has_died or connections == _CONNECTIONS:
                    raise
            if time.monotonic() - absent_since > _APPEAR_SECONDS:
                raise TimedOutError(f"version {version} did not appear in {_APPEAR_SECONDS:.0f} s")
        raise CancelledError(f"another call took the place of the one for version {version}")

    def _send_wish(self, client: _core.HostClient) -> bool:
        if self._wish is not None:
            version, writer, of_peers = self._wish
            slices = [(each.number, each.tensor.shape, each.box) for each in writer.slices]
            client.want(version, slices, of_peers)
        return True

    def stage(self, client: _core.HostClient, wanted: Wanted) -> Staged | None:
        """A request for `submit`."""
        update = client.stage(
            wanted.version,
            digest=wanted.digest,
            or_later=wanted.or_later,
            held=wanted.held,
            needs_no_mirror=wanted.needs_no_mirror,
            threads=self.source.threads,
        )
        if update is None:
            return None
        for warning in update.warnings():
            self._logger.warning("%s", warning)
        if not update.fits() or update.is_whole() or wanted.target is None:
            return Staged(client, update, None)
        update.prepare(wanted.target.native)
        staged = Staged(client, update, wanted.target)
        if not staged.reads_host and not update.has_mirror():  # A mirror may yet mend a slice.
            client.release()
        return staged
