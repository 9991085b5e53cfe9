"""Calls a user's `rollout_func` again if older weights may have answered its requests.

It may send them by itself, where no reply can be checked. But a follower never takes a running
server back to older weights. So it is enough that each server served the trainer's version before
the call, and is still the same process afterwards.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from accelerate.utils import gather_object

from pulse_rl._errors import InvalidArgumentError, TimedOutError
from pulse_rl.integrations._kit.serving import wait_until_served
from pulse_rl.integrations._servers import Client, EngineError, VllmServer

_logger = logging.getLogger("pulse_rl")

_TRIES = 5


class _Serving(NamedTuple):
    """Equal at two looks only if the server has had the same weights all the time between them."""

    instance: str
    label: str
    sleeps_and_wakes: object


class CheckedRolloutFunc:
    """Every rank calls it, and all of them repeat together, as the function may have collectives.

    `version` gives the trainer's, and is called only in the main process.
    """

    def __init__(
        self,
        function: Callable[[list[Any], Any], Any],
        version: Callable[[], Any],
        servers: Sequence[str],
        timeout: float,
        api_key: str | None,
    ) -> None:
        if not servers:
            raise InvalidArgumentError("name the servers that rollout_func sends its requests to")
        self._function, self._version = function, version
        self._servers, self._timeout, self._api_key = servers, timeout, api_key

    def __call__(self, prompts: list[Any], trainer: Any) -> Any:
        is_main, given = trainer.accelerator.is_main_process, copy.deepcopy(prompts)
        failure: Exception | None = None
        for _ in range(_TRIES):
            # This also keeps the other ranks' requests from coming before the version does.
            before = gather_object([self._wait_and_look() if is_main else None])[0]
            if before is None:
                continue
            try:
                output, failure = self._function(prompts, trainer), None
            except TimedOutError:
                raise  # TRL's client has waited already, and other ranks may be in its broadcast.
            except Exception as error:
                if self._look() == before:
                    raise
                failure = error
            # Two rounds, since the servers are looked at only once every rank has its replies.
            have_returned = all(gather_object([failure is None]))
            if have_returned and gather_object([is_main and self._look() == before])[0]:
                return output
            _logger.warning("a server restarted or slept during rollout_func; calling it again")
            prompts[:] = copy.deepcopy(given)
        raise EngineError(
            f"the servers changed during each of {_TRIES} calls of rollout_func; if "
            f"{self._servers[0]} is a load balancer, list the servers behind it in servers="
        ) from failure

    def _wait_and_look(self) -> list[_Serving] | None:
        version = self._version()
        wait_until_served(self._servers, version, timeout=self._timeout, api_key=self._api_key)
        found = self._look()
        return found if found and all(each.label == str(version) for each in found) else None

    def _look(self) -> list[_Serving] | None:
        try:
            return [_serving(Client(url, self._timeout, self._api_key)) for url in self._servers]
        except EngineError as error:
            _logger.warning("%s", error)
            return None


def _serving(client: Client) -> _Serving:
    # The id comes first, so that the label cannot be that of an earlier process.
    with client.look("/server_info?config_format=json").reading("vllm_config") as config:
        instance = config["instance_id"]
    state = VllmServer(client).state()
    return _Serving(instance, state.label, (state.sleeps, state.weights_marker))
