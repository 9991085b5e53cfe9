"""Asks again for a rollout that weights older than the trainer believes have generated.

Waiting for the servers at a sync is not enough. One that restarts answers from the weights that it
started with until its follower notices, and a load balancer may hide one that lags.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from pulse_rl._errors import TimedOutError
from pulse_rl._releases import check_release
from pulse_rl.integrations._servers import Client

_logger = logging.getLogger("pulse_rl")

# Earlier releases do not say which weights generated a reply.
_SERVER_RELEASES = ("0.34", "0.35", "0.36")
_RETRY_SECONDS = 0.5
# The last route reports its versions without being asked.
_ASKED_ROUTES = ("/v1/completions", "/v1/chat/completions")
_ROUTES = (*_ASKED_ROUTES, "/inference/v1/generate")


class _Rollout:
    """The tries at one request, which end `timeout` seconds after the first has failed."""

    def __init__(self, route: str, body: dict[str, Any], oldest: int, timeout: float) -> None:
        self.body = (
            body | {"return_weight_versions": True} if route.endswith(_ASKED_ROUTES) else body
        )
        self._oldest = oldest
        self._timeout = timeout
        self._deadline: float | None = None

    def accepts(self, reply: dict[str, Any]) -> bool:
        for choice in reply["choices"]:
            if (spans := choice.get("weight_versions")) is None:
                _warn_of_no_versions()
            for label in (span["version"] for span in spans or ()):
                if not label.isdecimal() or int(label) < self._oldest:
                    self.failed(f"the server generated with the weights {label!r}")
                    return False
        return True

    def failed(self, reason: str) -> None:
        problem = f"there is no rollout from version {self._oldest}: {reason}"
        if self._deadline is None:
            _logger.warning("%s; asking again", problem)
            self._deadline = time.monotonic() + self._timeout
        if time.monotonic() >= self._deadline:
            raise TimedOutError(f"{problem}; is `pulse-rl follow` running for each server?")


def check_server(url: str, timeout: float) -> None:
    found = Client(url, timeout).look("/version").get("version", str)
    check_release("a server of vLLM", _SERVER_RELEASES, found=found)


def check_client(client: Any, oldest: Callable[[], int | None], timeout: float) -> None:
    """For TRL's `VLLMClient`, whose own retries end before a large server has restarted."""
    post = client._post

    def checked_post(url: str, **request: Any) -> Any:
        if not url.endswith(_ROUTES) or (version := oldest()) is None:
            return post(url, **request)
        rollout = _Rollout(url, request.pop("json"), version, timeout)
        while True:
            try:
                reply = post(url, json=rollout.body, **request)
            except OSError as error:  # The base of every exception of `requests`.
                rollout.failed(str(error))
            else:
                if rollout.accepts(reply):
                    return reply
            time.sleep(_RETRY_SECONDS)

    client._post = checked_post


def checked_loop(make_loop: Callable[..., Any], oldest: Any, **arguments: Any) -> Any:
    """Makes TRL's `AsyncRolloutLoop` in its child process. `oldest` is a multiprocessing.Value."""
    loop = make_loop(**arguments)
    post = loop._post

    async def checked_post(path: str, payload: dict[str, Any], *rest: Any, **options: Any) -> Any:
        if not path.endswith(_ROUTES):
            return await post(path, payload, *rest, **options)
        rollout = _Rollout(path, payload, oldest.value, loop.config.vllm_server_timeout)
        while not rollout.accepts(reply := await post(path, rollout.body, *rest, **options)):
            await asyncio.sleep(_RETRY_SECONDS)
        return reply

    loop._post = checked_post
    return loop


@cache
def _warn_of_no_versions() -> None:
    _logger.warning(
        "the server does not say which weights generated a reply, as vLLM 0.35 does, so rollouts "
        "from just after a restart cannot be told from good ones"
    )
