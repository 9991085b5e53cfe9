"""Pulls a stream into a checkpoint folder, as `pulse pull` does."""

from typing import Any

from pulse_rl import _core
from pulse_rl._errors import TimedOutError, UnavailableError
from pulse_rl._handle import NativeHandle
from pulse_rl._options import (
    Places,
    Selector,
    Trust,
    check_counts,
    open_stream,
    reader_options,
    reporting,
    selector,
)
from pulse_rl._records import Arrival, PathLike


class Puller:
    """Keeps `folder` at a version of `stream`. The folder changes by one rename, and other files
    in it are kept. The options are those of `Subscriber`.
    """

    def __init__(
        self,
        stream: Places,
        folder: PathLike,
        *,
        trust: Trust = None,
        stream_id: str | None = None,
        accept_new_stream: bool = False,
        seed: PathLike | None = None,
        skip_non_finite: bool = False,
        report_to: PathLike | None = None,
        name: str | None = None,
        metrics: PathLike | None = None,
        threads: int = 0,
        transfers: int = 8,
    ) -> None:
        check_counts(threads=threads, transfers=transfers)
        reader = reader_options(
            trust,
            stream_id,
            accept_new_stream,
            seed,
            threads,
            skip_non_finite=skip_non_finite,
            reporting=reporting(report_to, name, metrics),
        )
        native = _core.Puller(open_stream(stream, transfers), folder, reader)
        self._handle = NativeHandle("puller", native, _core.Puller.free)

    def pull(
        self,
        *,
        version: int | None = None,
        step: int | None = None,
        pin: str | None = None,
        timeout: float | None = None,
    ) -> Arrival | None:
        """Brings the folder to the chosen version, by default the newest, or raises and leaves it
        as it was: NotFoundError if there is no such version yet.

        The first call checks every byte and always reports. A later one returns None if there was
        nothing to do, which costs about one request.

        It waits out an outage of the store. `timeout` limits that as in `Subscriber.stage`.
        """
        check_counts(timeout=timeout)
        with self._handle.use() as (native, cancel):
            try:
                return _arrival(native.pull(selector(version, step, pin), timeout, cancel))
            except TimedOutError as outage:
                message = f"nothing could be pulled within {timeout} s: {outage}"
                raise TimedOutError(message) from UnavailableError(str(outage))

    def _try_pull(self, wanted: Selector, timeout: float) -> Arrival | None:
        """`pull` with no retry, for a caller that waits out outages in a loop of its own."""
        with self._handle.use() as (native, cancel):
            return _arrival(native.try_pull(wanted, timeout, cancel))

    @property
    def newest_version(self) -> int | None:
        """The newest version that the store has shown."""
        with self._handle.use() as (native, _):
            return native.newest_version()

    def close(self) -> None:
        """Stops a `pull` that another thread is in, with CancelledError."""
        self._handle.close()

    def __enter__(self) -> "Puller":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _arrival(fields: dict[str, Any] | None) -> Arrival | None:
    return None if fields is None else Arrival(**fields)


def pull(
    stream: Places,
    folder: PathLike,
    *,
    version: int | None = None,
    step: int | None = None,
    pin: str | None = None,
    trust: Trust = None,
    stream_id: str | None = None,
    accept_new_stream: bool = False,
    seed: PathLike | None = None,
    skip_non_finite: bool = False,
    threads: int = 0,
    transfers: int = 8,
) -> Arrival:
    """Brings `folder` to one version of `stream`, by default the newest. It waits out an outage
    of the store for PULSE_STORE_PATIENCE seconds, or five minutes.
    """
    puller = Puller(
        stream,
        folder,
        trust=trust,
        stream_id=stream_id,
        accept_new_stream=accept_new_stream,
        seed=seed,
        skip_non_finite=skip_non_finite,
        threads=threads,
        transfers=transfers,
    )
    with puller, puller._handle.use() as (native, cancel):
        arrival = _arrival(native.pull_patiently(selector(version, step, pin), cancel))
    assert arrival is not None  # A puller's first call always reports.
    return arrival
