"""Replicas of a stream, and the state of a stream and its followers."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pulse_rl import _core
from pulse_rl._handle import NativeHandle
from pulse_rl._options import (
    Places,
    Trust,
    check_counts,
    key_files,
    open_stream,
    optional_text,
    reader_options,
    reporting,
)
from pulse_rl._records import PathLike, VersionInfo


@dataclass(frozen=True, kw_only=True)
class CopyReport:
    """What was copied, and the version that the replica has reached."""

    newest: VersionInfo
    versions: int
    anchors: int
    pins: list[str]  # Those that were set, moved or removed.
    repaired: int  # Patches, anchors and manifests that the replica had lost.
    deleted_objects: int
    bytes: int
    lag_seconds: float | None  # From the commit of `newest` to its arrival, if it is new.


@dataclass(frozen=True, kw_only=True)
class FollowerReport:
    """What a follower last said of itself. Times are Unix seconds, on its own clock."""

    name: str
    state: str  # starting, following, retrying, stopped, failed or silent.
    channel: str | None
    version: int | None
    step: int | None
    lag_versions: int | None  # From the newest version, or from its channel's.
    lag_seconds: float | None  # From the version's commit until it was served.
    last_error: str | None
    last_error_time: float | None
    time: float


@dataclass(frozen=True, kw_only=True)
class StreamStatus:
    newest: VersionInfo
    age_seconds: float
    # Means over the last 20 versions.
    interval_seconds: float | None
    patch_bytes: int | None
    share_changed: float | None
    anchor_version: int  # The newest full copy.
    anchor_bytes: int
    # These three are None, and `pins` is empty, on a store that cannot list.
    anchors: int | None
    stored_bytes: int | None
    stored_objects: int | None
    oldest_kept: int
    pins: dict[str, int]
    writer: Literal["none", "trainer", "unknown", "copier"]
    is_replica: bool
    source_version: int | None  # The newest that a replica's copier has seen.
    followers: list[FollowerReport]


def status(stream: Places, *, reports: PathLike | None = None, trust: Trust = None) -> StreamStatus:
    """The state of a stream, and of the followers whose `report_to` is `reports`, which is by
    default the stream itself.
    """
    place = optional_text("reports", reports)
    fields = _core.read_status(open_stream(stream), key_files(trust), place)
    fields["newest"] = VersionInfo(**fields["newest"])
    fields["followers"] = [FollowerReport(**follower) for follower in fields["followers"]]
    return StreamStatus(**fields)


class Copier:
    """Keeps an exact replica of a stream, as `pulse copy` does. It needs no signing key.

    Args:
        source: The stream, or a list of its replicas in order of preference.
        replica: A folder or a bucket prefix, which is empty or holds an earlier copy.
        trust: Files of public keys. If given, only what one of them signed is copied.
        stream_id: If given, only this stream is accepted.
        pins: The pins to copy from a source that cannot be listed. From any other, all are.
        repair: First read the replica back, and replace what is damaged.
        takeover: Make a replica of a place that holds the stream as an original.
        report_to, name, metrics: As for `Subscriber`.
        threads: For checking anchors before old versions are deleted. 0 is one for each core.
        transfers: Objects that move at once.
    """

    def __init__(
        self,
        source: Places,
        replica: PathLike,
        *,
        trust: Trust = None,
        stream_id: str | None = None,
        pins: str | Iterable[str] = (),
        repair: bool = False,
        takeover: bool = False,
        report_to: PathLike | None = None,
        name: str | None = None,
        metrics: PathLike | None = None,
        threads: int = 0,
        transfers: int = 8,
    ) -> None:
        check_counts(threads=threads, transfers=transfers)
        reader = reader_options(
            trust, stream_id, False, None, threads, reporting=reporting(report_to, name, metrics)
        )
        native = _core.Copier(
            open_stream(source, transfers),
            _core.Stream(os.fspath(replica), transfers),
            reader,
            [pins] if isinstance(pins, str) else list(pins),
            takeover,
            repair,
        )
        self._handle = NativeHandle("copier", native)

    def copy(self) -> CopyReport:
        """Brings the replica up to date. It waits out an outage for PULSE_STORE_PATIENCE seconds,
        or five minutes. If the source is damaged, it copies what it can and raises CorruptError.
        """
        with self._handle.use() as (native, cancel):
            return _copy_report(native.copy(cancel))

    def run(
        self, *, poll: float = 0.25, on_change: Callable[[CopyReport], None] | None = None
    ) -> None:
        """Keeps the replica up to date until `close`, through any outage. `on_change` is called on
        another thread, with what was done since its last call.
        """
        raised: list[BaseException] = []
        with self._handle.use() as (native, cancel):

            def tell(fields: dict[str, Any]) -> None:
                try:
                    if on_change is not None:
                        on_change(_copy_report(fields))
                except BaseException as error:  # The extension would keep only its text.
                    raised.append(error)
                    cancel.cancel()

            native.run(poll, tell, cancel)
        if raised:
            raise raised[0]

    def close(self) -> None:
        """Ends `run` in another thread, or `copy` with CancelledError."""
        self._handle.close()

    def __enter__(self) -> "Copier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def copy(source: Places, replica: PathLike, **options: Any) -> CopyReport:
    """Brings a replica of `source` up to date, once. The options are those of `Copier`."""
    with Copier(source, replica, **options) as copier:
        return copier.copy()


def _copy_report(fields: dict[str, Any]) -> CopyReport:
    fields["newest"] = VersionInfo(**fields["newest"])
    return CopyReport(**fields)
