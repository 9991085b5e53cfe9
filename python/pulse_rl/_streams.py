"""Keys, and the calls that look after a stream.

Each call waits out an outage of the store for PULSE_STORE_PATIENCE seconds, or five minutes.
"""

import os
from pathlib import Path

from pulse_rl import _core
from pulse_rl._options import Places, Trust, key_files, open_stream
from pulse_rl._records import GcReport, PathLike, Retention, VersionInfo


def keygen(file: PathLike) -> Path:
    """Writes a signing key to `file` and its public key to `file`.pub, which it returns."""
    _core.keygen(file)
    return Path(f"{os.fspath(file)}.pub")


def log(stream: Places, *, last: int | None = None, trust: Trust = None) -> list[VersionInfo]:
    """A stream's versions in order, or the newest `last` of them."""
    entries = _core.read_log(open_stream(stream), key_files(trust), last)
    return [VersionInfo(**entry) for entry, _ in entries]


def pin(
    stream: PathLike, version: int, name: str, *, key: PathLike | None = None, move: bool = False
) -> None:
    """Keeps `version` restorable until `unpin`. Readers that trust keys need the pin signed.

    With `move`, a name that is in use moves to this version in one step.
    """
    _core.pin(_core.Stream(os.fspath(stream)), version, name, key, move)


def unpin(stream: PathLike, name: str) -> None:
    _core.unpin(_core.Stream(os.fspath(stream)), name)


def collect_garbage(
    stream: PathLike, *, retention: Retention | None = None, dry_run: bool = False
) -> GcReport:
    """Deletes what the stream's policy, or `retention`, does not keep."""
    policy = None if retention is None else (retention.versions, retention.anchors)
    return GcReport(**_core.collect_garbage(_core.Stream(os.fspath(stream)), policy, dry_run))
