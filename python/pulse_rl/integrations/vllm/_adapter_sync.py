"""Brings a LoRA adapter that a trainer has saved to a folder on each host of its vLLM servers."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pulse_rl._errors import LocalIOError, PulseError, UnsupportedError, error_class
from pulse_rl.integrations._kit.host_folder import (
    checkpoint_in,
    has_pulled,
    is_last_look,
    last_look,
    poll_pauses,
    request_for,
)
from pulse_rl.integrations._kit.options import absolute_stream, refuse_skipping
from pulse_rl.integrations._kit.sender import WeightSender
from pulse_rl.integrations._servers import Client, VllmServer

_REQUEST_SECONDS = 600.0


def pull_status(request: Mapping[str, Any]) -> dict[str, Any]:
    """A vLLM worker's answer to the call "pull"."""
    try:
        return {"staging": not has_pulled(request), "error": None}
    except (PulseError, OSError) as error:
        if is_last_look(request):
            raise  # vLLM passes on the answers of the first replica only.
        code = error.code if isinstance(error, PulseError) else LocalIOError.code
        return {"error": {"code": code, "message": str(error)}}


def without_failure(ranks: list[Any]) -> list[Any]:
    for rank in ranks:
        if (failure := rank["error"]) is not None:
            raise error_class(failure["code"])(f"on a server, {failure['message']}")
    return ranks


class AdapterSync:
    """For the one rank that tells the servers to load the adapter. They generate all the while.

    Args:
        saved: The folder to which the trainer saves its adapter.
        options: Those of `WeightSender`.
        workers: Those of the servers' plugin. The hosts' folders are in "mirror", or else beside
            their own `saved`.
    """

    def __init__(
        self,
        stream: str,
        saved: str,
        servers: Sequence[str],
        options: Mapping[str, Any],
        workers: Mapping[str, Any],
    ) -> None:
        refuse_skipping(options)
        self._stream, self._saved = absolute_stream(stream), saved
        self._parent = workers.get("mirror") or f"{Path(saved)}-pulled"
        self._reader = {key: workers[key] for key in ("trust", "seed", "threads") if key in workers}
        self._servers = [VllmServer(Client(url, _REQUEST_SECONDS)) for url in servers]
        self._sender = WeightSender(self._stream, **options)
        self._seconds = 0.0

    def deliver(self, saved: str) -> str:
        """Returns the folder that has the adapter on every host."""
        if saved != self._saved:
            raise UnsupportedError(f"a stream holds one adapter, and {saved} is a second")
        began = time.monotonic()
        receipt = self._sender.publish(Path(saved))
        assert receipt is not None
        self._sender.wait()
        folder = Path(self._parent, receipt.info.stream_id)
        request = request_for(self._stream, receipt.info, folder, self._reader)
        servers, pauses = self._servers, poll_pauses()
        while servers := [server for server in servers if _is_pulling(server, request)]:
            time.sleep(next(pauses))
        for server in self._servers:
            without_failure(server.call_ranks("pull", last_look(request)))
        self._seconds = time.monotonic() - began
        return str(checkpoint_in(folder))

    def metrics(self) -> dict[str, float]:
        figures = self._sender.metrics()
        times = dict.fromkeys(("pulse/held_seconds", "pulse/lag_seconds"), self._seconds)
        return figures and figures | times

    def close(self) -> None:
        self._sender.close()


def _is_pulling(server: VllmServer, request: Mapping[str, Any]) -> bool:
    return any(rank["staging"] for rank in without_failure(server.call_ranks("pull", request)))
