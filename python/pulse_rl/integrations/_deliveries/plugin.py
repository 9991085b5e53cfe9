"""Delivers a version through the engine's plugin, whose ranks write it in place."""

import threading
from dataclasses import fields
from typing import Any

from pulse_rl import _core
from pulse_rl._errors import CancelledError, UnavailableError, error_class
from pulse_rl._handle import NativeHandle
from pulse_rl._options import Selector, open_stream
from pulse_rl._records import Arrival, VersionInfo
from pulse_rl.integrations._deliveries.delivery import PauseNeededError, same_version
from pulse_rl.integrations._servers import EngineError, Server

_STATUS_POLL_SECONDS = 0.05
_COUNTS = ("sparse_slices", "rewritten_slices", "whole_tensors")


class PluginDelivery:
    """This reads only manifests. `_in_place.updater` describes the calls that it makes."""

    def __init__(
        self, source: dict[str, Any], accept_new_stream: bool, skip_non_finite: bool
    ) -> None:
        self._source = source
        self._skips_non_finite = skip_non_finite
        reader = _core.ReaderOptions(
            source["trust"] or [],
            source["stream_id"],
            accept_new_stream,
            None,
            0,
            "",
            skip_non_finite,
        )
        self._watcher = NativeHandle(
            "follower", _core.Watcher(open_stream(source["stream"]), reader)
        )
        self._closed = threading.Event()

    @property
    def newest_version(self) -> int | None:
        with self._watcher.use() as (watcher, _):
            return watcher.newest_version()

    def check(self, server: Server) -> None:
        """Every kind has a plugin."""

    def prepare(
        self, server: Server, selector: Selector, served: VersionInfo | None, timeout: float
    ) -> VersionInfo:
        with self._watcher.use() as (watcher, cancel):
            wanted = VersionInfo(**watcher.try_find(selector, timeout, cancel))
        if served is not None and same_version(served, wanted):
            return served
        request = {
            # The ranks take whichever stream this follower has accepted.
            "source": {**self._source, "stream_id": wanted.stream_id, "accept_new_stream": True},
            "version": wanted.version,
            "digest": wanted.digest,
            # The later version that a host has staged for another server may be one to skip.
            "or_later": selector == (None, None, None) and not self._skips_non_finite,
            "whole": served is None,
        }
        ranks = self._stage(server, request)
        if any(rank["needs_plan"] for rank in ranks):
            if served is not None:
                raise PauseNeededError(f"the ranks must find their slices of {wanted.version}")
            _checked(server.call_ranks("plan", request))
            ranks = self._stage(server, request)
        newest = max(_staged(ranks), key=lambda info: info.version)
        if any(info.version != newest.version for info in _staged(ranks)):
            # Another server has taken one of the hosts further.
            ranks = self._stage(server, request | _identity(newest) | {"or_later": False})
        return _staged(ranks)[0]

    def load(self, server: Server, info: VersionInfo) -> dict[str, Any]:
        ranks = _checked(server.load_in_place(_identity(info)))
        for index, rank in enumerate(ranks):
            if (rank["version"], rank["digest"]) != (info.version, info.digest):
                raise EngineError(f"rank {index} does not hold version {info.version}: {rank}")
        loads = [rank["last_load"] for rank in ranks]
        return {
            "checked": True,  # A rank holds a version only once it has checked its slices.
            "ranks": len(ranks),
            "reloaded": any(load["reloaded"] for load in loads),
            **{count: sum(load[count] for load in loads) for count in _COUNTS},
        }

    def close(self) -> None:
        self._closed.set()
        self._watcher.close()

    def _stage(self, server: Server, request: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            ranks = server.call_ranks("stage", request)
        except EngineError as error:
            advice = "is this release of pulse-rl installed in the server's environment?"
            raise type(error)(f"{error}; {advice}") from None
        while any(rank["staging"] for rank in _checked(ranks)):
            for index, rank in enumerate(ranks):
                if rank["outage"]:
                    raise UnavailableError(f"rank {index}: {rank['outage']}")
            if self._closed.wait(_STATUS_POLL_SECONDS):
                raise CancelledError("the follower was closed")
            ranks = server.call_ranks("status", {})
        return ranks


def _identity(info: VersionInfo) -> dict[str, Any]:
    return {"version": info.version, "digest": info.digest}


def _staged(ranks: list[dict[str, Any]]) -> list[Arrival]:
    if any(rank["staged"] is None for rank in ranks):
        raise EngineError("the server has lost the version that it was staging")
    # The server may run a later release, which has more fields.
    names = [field.name for field in fields(Arrival)]
    return [Arrival(**{name: rank["staged"][name] for name in names}) for rank in ranks]


def _checked(ranks: list[Any]) -> list[dict[str, Any]]:
    """The ranks' statuses, unless one reports a failure."""
    for index, rank in enumerate(ranks):
        if not isinstance(rank, dict) or "error" not in rank:
            raise EngineError(f"rank {index} answered {rank!r} for its status; restart the server")
        if rank["error"] is not None:
            raise error_class(rank["error"]["code"])(f"rank {index}: {rank['error']['message']}")
    return ranks
