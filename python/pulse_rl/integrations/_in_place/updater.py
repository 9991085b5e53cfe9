"""Answers a follower's calls on one rank of an engine."""

import json
import logging
import math
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch

from pulse_rl import _core
from pulse_rl._arrays import library_shape
from pulse_rl._arrays.torch_array import torch_dtype
from pulse_rl._errors import (
    CorruptError,
    InvalidArgumentError,
    LocalIOError,
    PulseError,
    UnsupportedError,
    error_class,
)
from pulse_rl._records import TensorInfo
from pulse_rl.integrations._engine_error import EngineError
from pulse_rl.integrations._in_place.completeness import elements_taken, refuse_unused
from pulse_rl.integrations._in_place.engine import Box, CheckpointTensor, Engine, Plan
from pulse_rl.integrations._in_place.host import Source
from pulse_rl.integrations._in_place.placement import slices_of
from pulse_rl.integrations._in_place.staging import Staged, Stager, Wanted
from pulse_rl.integrations._in_place.writer import Load, RankWriter, wrong_tensors
from pulse_rl.integrations._model_folder import refuse_adapter

_Result = TypeVar("_Result")


class _Planned(NamedTuple):
    """What a rank tells its group of its plan."""

    host: str
    boxes: list[tuple[int, Box]]  # Each with its tensor's number.
    can_check: bool  # Whether it could do without a mirror.


class RankUpdater:
    """The calls are these, and each returns the rank's status.

    stage: Starts to get a version in the background.
    status: Does nothing more.
    plan: Finds the rank's slices. It spoils the weights, and is needed before the first `stage`
        and when a version has other tensors. The status then says "needs_plan".
    load: Writes a version, after doing whichever of the above are still needed.

    A request has "version", and may have "source" (the fields of `Source`), "digest", "or_later"
    (take a later version if the host already has one) and "whole" (the weights were lost). The
    ranks of a group must all get `plan` and `load`, while the engine is paused.
    """

    def __init__(self, engine: Engine, logger: logging.Logger) -> None:
        self._engine = engine
        self._logger = logger
        self._stager: Stager | None = None
        self._writer: RankWriter | None = None
        self._names: list[str] = []  # Of the tensors that were planned for.
        self._group_can_check = False  # Whether it can do without a mirror.
        self._staging: Future[Staged] | None = None
        self._describing: Future[_core.HostDescription] | None = None  # In its place, with no plan.
        self._held: tuple[_core.HostVersion, str] | None = None  # With its digest.
        self._last_load: Load | None = None
        self._failure: dict[str, str] | None = None

    def call(self, method: str, request: Mapping[str, Any]) -> dict[str, Any]:
        """A failure is left in the status, under "error"."""
        if method != "status":
            self._failure = None
            try:
                actions = {"stage": self._stage, "plan": self._plan, "load": self._load}
                if method not in actions:
                    raise InvalidArgumentError(f"there is no call {method!r}")
                if request.get("source"):
                    self.use_source(Source(**request["source"]))
                actions[method]({"version": None, **request})
            except Exception as error:
                self._failure = _describe(error)
                if not isinstance(error, PulseError):
                    self._logger.exception("PULSE's call %r failed", method)
        return self._status()

    def use_source(self, source: Source) -> None:
        if self._stager is None or self._stager.source != source:
            self.close(may_come_back=False)
            self._stager = Stager(source, self._logger)

    def close(self, *, may_come_back: bool = True) -> None:
        """If the engine may come back, the host keeps its mirror for a while."""
        if self._stager is not None:
            self._stager.close(may_come_back=may_come_back)
        self._stager = self._writer = self._staging = self._describing = self._held = None

    def _status(self) -> dict[str, Any]:
        failure, staged, needs_plan = self._failure, None, self._writer is None
        job = self._staging or self._describing
        staging = job is not None and not job.done()
        if job is not None and not staging:
            if (error := job.exception()) is not None:
                failure = failure or _describe(error)
            elif isinstance(found := job.result(), Staged):
                staged, needs_plan = found.update.arrival(), not found.update.fits()
            else:
                staged = found.arrival()
        return {
            "version": self._held and self._held[0].number,
            "digest": self._held and self._held[1],
            "last_load": self._last_load and asdict(self._last_load),
            "needs_plan": needs_plan,
            "staging": staging,
            "outage": self._stager.outage if self._stager and staging else None,
            "staged": staged,
            "error": failure,
        }

    def _named_stager(self) -> Stager:
        if self._stager is None:
            raise InvalidArgumentError("name the stream first, with init_weight_transfer_engine")
        return self._stager

    def _stage(self, request: Mapping[str, Any]) -> None:
        self._staging = self._describing = None
        stager, writer = self._named_stager(), self._writer
        if request.get("whole"):
            self._held = None
        if writer is None:
            self._describing = stager.describe(request["version"], patient=True)
            return
        target = writer.target if self._held else None
        wanted = Wanted(
            request["version"],
            request.get("digest"),
            request.get("or_later", False),
            self._held[0] if self._held else None,
            self._group_can_check and (target is None or target.is_complete),
            target,
        )
        self._staging = stager.start(wanted)

    def _plan(self, request: Mapping[str, Any]) -> None:
        self._staging = self._describing = None
        description, _ = self._together(lambda: (self._describe_version(request), None))
        tensors = [_checkpoint_tensor(*fields) for fields in description.tensors()]
        self._writer = self._held = None
        writer, group = self._together(lambda: self._make_writer(tensors))
        boxes = [box for rank in group for box in rank.boxes]
        host = socket.gethostname()
        of_peers = [number for rank in group if rank.host == host for number, _ in rank.boxes]
        taken = elements_taken(boxes)
        config = json.loads(description.configs().get("config.json", b"{}"))

        def accept() -> tuple[None, None]:
            refuse_unused(tensors, taken, config, self._engine)
            self._named_stager().want(description, writer, of_peers)
            return None, None

        self._together(accept)
        self._writer, self._names = writer, [tensor.name for tensor in tensors]
        self._group_can_check = all(rank.can_check for rank in group) and all(
            count == math.prod(tensors[number].shape) for number, count in taken.items()
        )

    def _describe_version(self, request: Mapping[str, Any]) -> _core.HostDescription:
        found = self._named_stager().describe(request["version"], patient=False)
        description = found.result()
        refuse_adapter(description.configs())
        return description

    @torch.no_grad()
    def _make_writer(self, tensors: list[CheckpointTensor]) -> tuple[RankWriter, _Planned]:
        self._engine.begin()
        try:
            plan = self._engine.plan(tensors)
        except UnsupportedError as error:
            self._logger.warning("PULSE will reload this model in full at each update: %s", error)
            plan = Plan()
        slices = slices_of(plan, tensors, self._engine.model)
        threads = self._named_stager().source.threads
        writer = RankWriter(self._engine, slices, plan.cleared, threads)
        can_check = bool(plan.copies) and writer.reaches_every_slice()
        boxes = [(each.number, each.box) for each in slices]
        return writer, _Planned(socket.gethostname(), boxes, can_check)

    def _load(self, request: Mapping[str, Any]) -> None:
        try:
            self._load_with_lease(request)
        except Exception:
            if self._stager is not None:
                self._stager.release()
            raise

    def _load_with_lease(self, request: Mapping[str, Any]) -> None:
        staged, group = self._together(lambda: self._wait_until_staged(request))
        if None in group:
            self._plan(request)
            staged, group = self._together(lambda: self._wait_until_staged(request))
        writer, self._staging, self._held = self._writer, None, None
        if staged is None or writer is None or None in group:
            raise LocalIOError(f"version {request['version']} changed while it was being loaded")
        client, update, share = staged.client, staged.update, not all(group)

        def write() -> tuple[Load, Any]:
            # Only now, since a rank that waited for its peers could be keeping them from the host.
            if not client.hold() and staged.reads_host:
                raise LocalIOError("the host moved on to another version before the load")
            written = writer.write(client, update, staged.target is not None, share)
            was_there = client.release()
            # Nothing else shows that a cast, or the engine's loader, read this version's bytes.
            if update.has_mirror() and not was_there and not all(s.is_exact for s in writer.slices):
                raise LocalIOError("the host's PULSE service ended during the load")
            return written

        load, shares = self._together(write) if share else write()
        if not update.has_mirror() and (wrong := wrong_tensors(chain(*shares), update.crcs())):
            raise CorruptError(
                f"{len(wrong)} of the server's tensors differ from the version's checksums, such "
                f"as {self._names[wrong[0]]}; the next load is whole"
            )
        self._held, self._last_load = (update.version(), update.digest()), load

    def _wait_until_staged(self, request: Mapping[str, Any]) -> tuple[Staged | None, bool | None]:
        """The version, and whether it has a mirror. Both are None if a plan is due."""
        stager = self._named_stager()
        if self._writer is None:
            # The version may be yet to appear, or the store may be down.
            stager.describe(request["version"], patient=True).result()
            return None, None
        if not self._has_staged(request):
            self._stage({**request, "or_later": False})
        assert self._staging is not None
        staged = self._staging.result()
        if not _answers(staged, request):
            raise LocalIOError(f"this host's version {request['version']} has another digest")
        return (staged, staged.update.has_mirror()) if staged.update.fits() else (None, None)

    def _has_staged(self, request: Mapping[str, Any]) -> bool:
        if self._staging is None or self._staging.exception():
            return False
        staged = self._staging.result()
        return _answers(staged, request) and (not staged.reads_host or staged.client.renew())

    def _together(self, action: Callable[[], tuple[_Result, Any]]) -> tuple[_Result, list[Any]]:
        """Runs an action that gives a result and an item for the group. Returns that result and
        every rank's item, or raises on all ranks if it raised on any.
        """
        try:
            result, item = action()
        except Exception as error:
            self._engine.gather((_describe(error), None))
            raise
        outcomes = self._engine.gather((None, item))
        for failure, _ in outcomes:
            if failure is not None:
                raise error_class(failure["code"])(f"on another rank, {failure['message']}")
        return result, [item for _, item in outcomes]


def _answers(staged: Staged, request: Mapping[str, Any]) -> bool:
    same_number: bool = staged.update.version().number == request["version"]
    return same_number and request.get("digest") in (None, staged.update.digest())


def _checkpoint_tensor(name: str, dtype: str, shape: list[int]) -> CheckpointTensor:
    info = TensorInfo(name, dtype, tuple(shape))
    return CheckpointTensor(name, torch_dtype(dtype), library_shape(info))


def _describe(failure: BaseException) -> dict[str, str]:
    if isinstance(failure, PulseError):
        return {"code": failure.code, "message": str(failure)}
    return {"code": EngineError.code, "message": f"{type(failure).__name__}: {failure}"}
