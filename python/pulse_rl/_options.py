"""Checks of the options that several classes share."""

import os
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._records import PathLike

# A stream, or a list of its replicas in order of preference.
Places: TypeAlias = PathLike | Sequence[PathLike]
# The place for reports, the follower's name and the target for metrics. "" leaves one out.
Reporting: TypeAlias = tuple[str, str, str]
Trust: TypeAlias = PathLike | Iterable[PathLike] | None
# A version, a step and a pin, of which at most one is given. None of them means the newest.
Selector: TypeAlias = tuple[int | None, int | None, str | None]


def locations(stream: Places) -> list[str]:
    places = [stream] if isinstance(stream, str | bytes | os.PathLike) else stream
    return [os.fspath(place) for place in places]


def open_stream(stream: Places, transfers: int = 8) -> _core.Stream:
    return _core.Stream.of_replicas([_core.Stream(place, transfers) for place in locations(stream)])


def optional_text(option: str, value: PathLike | None) -> str:
    """The extension takes "" for none. A user's "" is more likely an unset shell variable."""
    if not isinstance(value, str | os.PathLike | None) or value == "":
        raise InvalidArgumentError(f"{option} is text or None, and cannot be {value!r}")
    return "" if value is None else os.fspath(value)


def reporting(report_to: PathLike | None, name: str | None, metrics: PathLike | None) -> Reporting:
    place = optional_text("report_to", report_to)
    return place, optional_text("name", name), optional_text("metrics", metrics)


def key_files(trust: Trust) -> list[PathLike]:
    if trust is None:
        return []
    files: list[PathLike] = [trust] if isinstance(trust, str | os.PathLike) else list(trust)
    if not files:
        raise InvalidArgumentError("trust names no key; pass None to accept unsigned versions")
    return files


def wanted_id(stream_id: str | None) -> str:
    """The extension takes "" for any stream. A user's "" is more likely an unset shell variable."""
    if stream_id == "":
        raise InvalidArgumentError("stream_id is empty; pass None to accept any stream")
    return stream_id or ""


def reader_options(
    trust: Trust,
    stream_id: str | None,
    accept_new_stream: bool,
    seed: PathLike | None,
    threads: int,
    *,
    channel: str | None = None,
    skip_non_finite: bool = False,
    reporting: Reporting = ("", "", ""),
) -> _core.ReaderOptions:
    return _core.ReaderOptions(
        key_files(trust),
        wanted_id(stream_id),
        accept_new_stream,
        seed,
        threads,
        optional_text("channel", channel),
        skip_non_finite,
        reporting,
    )


def check_counts(**counts: float | None) -> None:
    for name, count in counts.items():
        if count is not None and not count >= 0:
            raise InvalidArgumentError(f"{name} must not be negative, and is {count}")


def selector(version: int | None, step: int | None, pin: str | None) -> Selector:
    if sum(choice is not None for choice in (version, step, pin)) > 1:
        raise InvalidArgumentError("give at most one of version, step and pin")
    check_counts(version=version, step=step)
    return version, step, pin
