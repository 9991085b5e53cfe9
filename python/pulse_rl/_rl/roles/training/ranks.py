"""The processes that torchrun started for one trainer. Rank 0 decides, and the others follow."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pulse_rl._errors import PulseError, UnavailableError, first_line
from pulse_rl._ranks.connect import members_of
from pulse_rl._ranks.link import Link
from pulse_rl._ranks.vote import Decide, vote
from pulse_rl._rl.policy import choose_device
from pulse_rl._rl.settings import SettingError
from pulse_rl._rl.shards import FsdpShards, Shards

_Result = TypeVar("_Result")

_COLLECTIVE_SECONDS = 1800
_IDLE_SECONDS = 10**8  # Rank 0 may wait for rollouts for any time. Its death ends the wait at once.
_logger = logging.getLogger("pulse_rl")


class LostRankError(PulseError):
    """Unlike an outage of the store, it does not pass."""


class Ranks:
    """`device` is the setting. With several ranks, `stack` tells the others to stop."""

    def __init__(self, device: str, stack: ExitStack) -> None:
        self.device, self.shards = device, Shards()
        self.group: dist.ProcessGroup | None = None
        self._link: Link | None = None
        self._is_connected = False
        if (count := int(os.environ.get("WORLD_SIZE") or 1)) == 1:
            return
        if os.environ.get("RANK") == "0":
            _logger.info("waiting for all %d ranks of WORLD_SIZE", count)
        own = _own_device(device)
        backend = "nccl" if own.type == "cuda" else "gloo"
        try:
            dist.init_process_group(backend, timeout=timedelta(seconds=_COLLECTIVE_SECONDS))
        except (RuntimeError, ValueError) as error:
            raise UnavailableError(f"cannot reach the other ranks: {first_line(error)}") from None
        self.device, self.shards, self.group = str(own), FsdpShards(own), dist.group.WORLD
        self._link = Link(members_of(self.group), "trainer", _COLLECTIVE_SECONDS)
        self._link.timeout, self._is_connected = _IDLE_SECONDS, True
        stack.callback(self._stop)

    def call(self, method: Callable[..., _Result], *arguments: Any, **own: Any) -> _Result:
        """On rank 0: every rank runs that method of its own object. A failure is raised on all.

        JSON must hold `arguments`. Only this rank gets `own`, and gives the result.
        """
        return self._lead(method, arguments, own, collects=False)[0]

    def collect(self, method: Callable[..., _Result], *arguments: Any, **own: Any) -> list[_Result]:
        """The same, but it gives each rank's result, which JSON must hold."""
        result, all_results = self._lead(method, arguments, own, collects=True)
        return [result] if self._link is None else all_results

    def follow(self, target: object) -> None:
        """On another rank: makes rank 0's calls on `target`, until that rank stops."""
        while (order := self._next_order(None)) is not None:
            name, arguments, collects = order
            with suppress(PulseError):  # Rank 0 has the error too, and decides what follows.
                self._run(name, partial(getattr(target, name), *arguments), collects)

    def _lead(
        self, method: Callable[..., _Result], arguments: Any, own: dict[str, Any], collects: bool
    ) -> tuple[_Result, list[_Result]]:
        work = partial(method, *arguments, **own)
        if self._link is None:
            return work(), []
        self._next_order([method.__name__, arguments, collects])
        return self._run(method.__name__, work, collects)

    def _next_order(self, own: Any) -> Any:
        try:
            return self._vote("the next call", lambda: own, lambda orders: orders[0])[1]
        except UnavailableError as error:
            self._disconnect()
            raise LostRankError(str(error)) from None

    def _run(self, name: str, work: Callable[[], _Result], collects: bool) -> tuple[_Result, Any]:
        def run_or_leave() -> _Result:
            try:
                return work()
            except PulseError:
                raise
            except BaseException:
                # The others may be inside a collective, so waiting for their votes would hang.
                self._disconnect()
                raise

        decide = (lambda results: list(results.values())) if collects else None
        return self._vote(name, run_or_leave, decide)

    def _vote(
        self, name: str, work: Callable[[], _Result], decide: Decide | None
    ) -> tuple[_Result, Any]:
        assert self._link is not None
        try:
            return vote(self._link, name, work, decide)
        except KeyboardInterrupt:
            self._disconnect()  # A message may be half sent.
            raise

    def _disconnect(self) -> None:
        assert self._link is not None
        self._is_connected = False
        self._link.close()

    def _stop(self) -> None:
        assert self._link is not None
        if self._is_connected:
            with suppress(LostRankError):
                if self.shards.rank == 0:
                    self._next_order(None)
                self._link.leave()
                dist.destroy_process_group()


def _own_device(setting: str) -> torch.device:
    if ":" in setting:
        raise SettingError("device", f"is {setting!r}, but under torchrun each rank takes its own")
    if setting == "cuda" or (setting == "auto" and torch.cuda.is_available()):
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
        return device
    return choose_device(setting)
