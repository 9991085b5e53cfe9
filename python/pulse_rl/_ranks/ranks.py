"""A team over torch.distributed."""

import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist

from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._errors import InvalidArgumentError, PulseError, error_class
from pulse_rl._ranks.gloo import FOREGROUND, GlooCollective
from pulse_rl._ranks.placement import Part
from pulse_rl._ranks.plan import Offer, assign
from pulse_rl._ranks.team import Team
from pulse_rl._records import TensorInfo

# A state dict does not say which tensors are buffers, but those that differ by rank are small.
_SMALL_BYTES = 64 << 10
_SAMPLE_BYTES = 4 << 10


class Ranks(Team):
    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.collective = self._gloo = GlooCollective(group, timeout)
        self.is_leader = self._gloo.rank == 0
        # The plan is made again only when some rank's parts change.
        self._layout: object = None
        self._mine: list[int] = []
        self._tensors: list[TensorInfo] = []

    def meet(self, call: str, cancel: _core.Cancel, failure: BaseException | None = None) -> None:
        self._exchange(call, cancel, failure, None, lambda _: None)

    def divide(
        self, parts: list[Part], cancel: _core.Cancel
    ) -> tuple[list[Part], list[TensorInfo]]:
        layout = [(part.info, part.begin, part.end) for part in parts]
        failure = None
        if self._exchange("publish", cancel, None, layout != self._layout, any):
            self._layout, offers = None, None
            try:
                offers = [_offer(part) for part in parts]
            except Exception as error:
                failure = error
            self._mine = self._exchange("plan", cancel, failure, offers, self._plan)[
                self._gloo.rank
            ]
            self._layout = layout
        return [parts[position] for position in self._mine], self._tensors

    def check_reach(self, part: Part) -> None:
        pass

    def leave(self) -> None:
        self._gloo.close()

    def _plan(self, listed: list[Any]) -> list[list[int]]:
        offers = [[Offer(*fields) for fields in rank_offers] for rank_offers in listed]
        tensors = (TensorInfo(o.name, o.dtype, tuple(o.shape)) for rank in offers for o in rank)
        self._tensors = list(dict.fromkeys(tensors))
        return assign(offers)

    def _exchange(
        self,
        call: str,
        cancel: _core.Cancel,
        failure: BaseException | None,
        message: object,
        decide: Callable[[list[Any]], object],
    ) -> Any:
        """Every rank's answer is the leader's decision on all the messages, or an exception."""
        self._gloo.cancel = cancel
        note = {"call": call, "message": message, "failure": failure and _describe(failure)}
        notes = self._gloo.gather(FOREGROUND, json.dumps(note).encode())
        verdict = json.dumps(_judge(list(map(json.loads, notes)), decide)) if notes else ""
        answer = json.loads(self._gloo.broadcast(FOREGROUND, verdict.encode()))
        if failure is not None:
            raise failure
        if "failure" in answer:
            code, text = answer["failure"]
            raise error_class(code)(text)
        return answer["decision"]


def _judge(notes: list[Any], decide: Callable[[list[Any]], object]) -> dict[str, object]:
    try:
        for rank, note in enumerate(notes):
            if note["failure"]:
                code, text = note["failure"]
                raise error_class(code)(f"rank {rank} failed: {text}")
        for rank, note in enumerate(notes):
            if note["call"] != notes[0]["call"]:
                raise InvalidArgumentError(
                    f"rank 0 came to {notes[0]['call']} and rank {rank} to {note['call']}; "
                    "all ranks must make the same calls"
                )
        return {"decision": decide([note["message"] for note in notes])}
    except PulseError as error:
        return {"failure": (error.code, str(error))}


def _describe(failure: BaseException) -> tuple[str, str]:
    if isinstance(failure, PulseError):
        return failure.code, str(failure)
    return PulseError.code, f"{type(failure).__name__}: {failure}"


def _offer(part: Part) -> Offer:
    may_differ = part.weight.is_buffer or part.end - part.begin < _SMALL_BYTES
    sample = None
    if part.local is not None and not may_differ:
        data = np.empty(_SAMPLE_BYTES, np.uint8)
        wrap(part.info.name, part.local, part.weight.cast).read(0, data)
        sample = zlib.crc32(data.data)
    return Offer(*part.info, part.begin, part.end, may_differ, sample)
