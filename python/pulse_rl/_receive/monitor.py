"""The reports and metrics of a follower whose loop is in Python."""

from pulse_rl import _core
from pulse_rl._errors import CancelledError, PulseError
from pulse_rl._options import Places, Reporting, open_stream, reader_options
from pulse_rl._records import Arrival, VersionInfo


class FollowerMonitor:
    """Any thread may call it, and only `close` waits for a store.

    `job` tells this follower from others on its host, and is the same after a restart.
    """

    def __init__(self, stream: Places, reporting: Reporting, job: str) -> None:
        options = reader_options(None, None, False, None, 0, reporting=reporting)
        self._native = _core.FollowerMonitor(open_stream(stream), options, job)

    def follows(self, channel: str | None) -> None:
        self._native.follows(channel or "")

    def checked(self, newest_version: int | None) -> None:
        """A try has succeeded, with or without a new version."""
        self._native.checked(newest_version)

    def failed(self, error: PulseError) -> None:
        if not isinstance(error, CancelledError):
            self._native.failed(error.code, str(error).encode(errors="replace"))

    def received(self, info: VersionInfo) -> None:
        if isinstance(info, Arrival):
            overlapping = max(info.download_seconds, info.apply_seconds)
            seconds = info.plan_seconds + overlapping + info.commit_seconds
            self._native.received(_identity(info), info.downloaded_bytes, seconds)

    def serves(self, info: VersionInfo | None) -> None:
        self._native.serves(None if info is None else _identity(info))

    def close(self) -> None:
        """Reports that the follower has stopped, and frees the address of its metrics."""
        self._native.free()


def _identity(info: VersionInfo) -> tuple[str, int, int, float]:
    return info.stream_id, info.version, info.step, info.time
