"""Pulls a stream into a checkpoint folder, as `pulse pull` does."""

import os

from pulse_rl import _core
from pulse_rl._options import Trust, check_counts, key_files, selector, wanted_id
from pulse_rl._records import Arrival, PathLike
from pulse_rl._session import Session


class Puller:
    """Keeps `folder` at a version of `stream`. The folder changes by one rename, and other files
    in it are kept. The options are those of `Subscriber`.
    """

    def __init__(
        self,
        stream: PathLike,
        folder: PathLike,
        *,
        trust: Trust = None,
        stream_id: str | None = None,
        accept_new_stream: bool = False,
        seed: PathLike | None = None,
        threads: int = 0,
        transfers: int = 8,
    ) -> None:
        check_counts(threads=threads, transfers=transfers)
        reader = _core.ReaderOptions(
            key_files(trust), wanted_id(stream_id), accept_new_stream, seed, threads
        )
        native = _core.Puller(_core.Stream(os.fspath(stream), transfers), folder, reader)
        self._session = Session("puller", native)

    def pull(
        self, *, version: int | None = None, step: int | None = None, pin: str | None = None
    ) -> Arrival | None:
        """Brings the folder to the chosen version, by default the newest, or raises and leaves it
        as it was: NotFoundError if there is no such version yet.

        The first call checks every byte and always reports. A later one returns None if there was
        nothing to do, which costs about one request.
        """
        with self._session.use() as (native, cancel):
            arrival = native.pull(selector(version, step, pin), cancel)
        return None if arrival is None else Arrival(**arrival)

    @property
    def newest_version(self) -> int | None:
        """The newest version that the store has shown."""
        with self._session.use() as (native, _):
            return native.newest_version()

    def close(self) -> None:
        """Stops a `pull` that another thread is in, with CancelledError."""
        self._session.close()

    def __enter__(self) -> "Puller":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def pull(
    stream: PathLike,
    folder: PathLike,
    *,
    version: int | None = None,
    step: int | None = None,
    pin: str | None = None,
    trust: Trust = None,
    stream_id: str | None = None,
    accept_new_stream: bool = False,
    seed: PathLike | None = None,
    threads: int = 0,
    transfers: int = 8,
) -> Arrival:
    """Brings `folder` to one version of `stream`, by default the newest."""
    with Puller(
        stream,
        folder,
        trust=trust,
        stream_id=stream_id,
        accept_new_stream=accept_new_stream,
        seed=seed,
        threads=threads,
        transfers=transfers,
    ) as puller:
        arrival = puller.pull(version=version, step=step, pin=pin)
    assert arrival is not None  # A puller's first call always reports.
    return arrival
