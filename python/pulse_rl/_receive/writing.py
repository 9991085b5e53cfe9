"""Writes updates into a live model, and tracks what that model holds.

C++ writes a model that is contiguous in host memory. Any other, as on a GPU, is written here
through a bounded buffer. So is that of a subscriber with no base, which C++ would patch unchecked.
"""

import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from pulse_rl import _core
from pulse_rl._arrays.array import Array, Memory
from pulse_rl._arrays.staging import Staging
from pulse_rl._errors import InvalidArgumentError, UnsupportedError, WrongBaseError
from pulse_rl._model.source import target_layouts
from pulse_rl._receive.target import Slot, lacking, match, target_array
from pulse_rl._records import TensorInfo, Weights

Base: TypeAlias = Literal["mirror", "target", "none"]
# Stages on these tensors: each in place, or with a function that reads it.
StageOn: TypeAlias = Callable[[list[tuple[TensorInfo, Memory | None, object]]], _core.Update | None]

_logger = logging.getLogger("pulse_rl")
BUFFER_BYTES = 32 << 20
_SPARSE_WINDOW_BYTES = 64 << 20


def sparse_windows(size: int) -> Iterator[tuple[int, int]]:
    """The ranges of a tensor's bytes whose changes are taken at once."""
    for begin in range(0, size, _SPARSE_WINDOW_BYTES):
        yield begin, min(size, begin + _SPARSE_WINDOW_BYTES)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Python's collector would walk the whole heap again and again, while the engine is paused."""
    # Only a call that will turn it on again may turn it off: another thread may be in here too.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Writer:
    def __init__(self, base: Base, target: "Weights | None") -> None:
        self.version: int | None = None
        self._base = base
        if isinstance(target, Iterator):
            target = list(target)
        self._target = target
        self._staging = Staging(BUFFER_BYTES)
        self._layout = 0  # Which of the target's layouts the stream was last found to be in.
        # Of what changes build on, by name, where C++ cannot check that.
        self._fingerprints: dict[str, int] = {}
        if target is not None:
            target_layouts(target)[0]()  # Refuses what is not weights.

    def stage(self, subscriber: _core.Subscriber, stage_on: StageOn) -> _core.Update | None:
        try:
            return stage_on([]) if self._target is None else self._stage_on_target(stage_on)
        finally:
            self.version = subscriber.version()

    def _stage_on_target(self, stage_on: StageOn) -> _core.Update | None:
        layouts = target_layouts(self._target)
        refusals = []
        for choice in sorted(range(len(layouts)), key=lambda choice: choice != self._layout):
            try:
                arrays = [target_array(weight) for weight in layouts[choice]().values()]
                update = stage_on([(a.info, a.memory(), partial(_read, a)) for a in arrays])
            except (InvalidArgumentError, UnsupportedError) as refusal:
                refusals.append(refusal)
                continue
            self._layout = choice
            if update is not None and any(array.memory() is None for array in arrays):
                self._fingerprints = {array.info.name: array.fingerprint() for array in arrays}
            return update
        raise refusals[0]

    @_without_collections()
    def apply(
        self,
        subscriber: _core.Subscriber,
        update: _core.Update,
        layout: Sequence[TensorInfo],
        aliases: Mapping[str, str],
        target: Weights,
    ) -> None:
        slots = _match(target, layout, aliases)
        _check_ties(update, slots)
        in_place = [
            (slot.array.info, memory)
            for slot in slots
            if (memory := slot.array.memory()) is not None
        ]
        try:
            if len(in_place) == len(slots) and self._base != "none":
                self._fingerprints = {}
                update.apply_to(in_place)
            else:
                self._write(update, slots)
                update.commit()
        except InvalidArgumentError:
            self.version = subscriber.version()
            raise
        except BaseException:
            self.invalidate(subscriber)
            raise

    def commit_elsewhere(self, update: _core.Update) -> None:
        self._fingerprints = {}
        update.commit()

    def invalidate(self, subscriber: _core.Subscriber) -> None:
        self.version = None
        self._fingerprints = {}
        subscriber.invalidate()

    def _write(self, update: _core.Update, slots: list[Slot]) -> None:
        # With the target as the base, a copy is made from a tensor before that one changes.
        remade = dict.fromkeys(slot for slot in slots if slot.is_copy and self._base == "target")
        distinct = {s.identity: s for s in slots if s not in remade}.values()
        reads_target = self._base == "target" and update.arrival()["anchor"] is None
        as_expected = all(
            self._fingerprints.get(slot.array.info.name) == slot.array.fingerprint()
            for slot in distinct
            if update.change(slot.index) != "whole" or reads_target
        )
        if not as_expected and self._base != "mirror":
            raise WrongBaseError(
                "the target is not as this update expects, and there is no mirror to rewrite it "
                "from; stage again"
            )
        if not as_expected and self._fingerprints:
            _logger.warning("the target is not as the last update left it; writing it in full")
        self._fingerprints = {}
        for slot in remade:
            self._write_whole(update, slot)
        for slot in distinct:
            change = update.change(slot.index) if as_expected else "whole"
            if change == "whole":
                self._write_whole(update, slot)
            elif change == "sparse":
                self._scatter(update, slot)
        self._fingerprints = {slot.array.info.name: slot.array.fingerprint() for slot in distinct}

    def _write_whole(self, update: _core.Update, slot: Slot) -> None:
        buffer = self._staging.buffer_for(slot.array)
        for offset in range(0, slot.array.nbytes, len(buffer)):
            piece = buffer[: slot.array.nbytes - offset]
            update.read(slot.index, offset, piece)
            slot.array.write(offset, piece)

    def _scatter(self, update: _core.Update, slot: Slot) -> None:
        buffer, lane = self._staging.buffer_for(slot.array), slot.array.lane_bytes
        batch = len(buffer) // 16  # An index, and a value of at most 8 bytes.
        index_buffer, value_buffer = buffer[: 8 * batch].view(np.int64), buffer[8 * batch :]
        for begin, end in sparse_windows(slot.array.nbytes):
            indices, values = update.changes(slot.index, begin, end)
            for first in range(0, len(indices), batch):
                count = min(batch, len(indices) - first)
                index_buffer[:count] = indices[first : first + count]
                value_buffer[: count * lane] = values[first * lane : (first + count) * lane]
                slot.array.scatter(index_buffer[:count], value_buffer[: count * lane])


def _match(target: Weights, layout: Sequence[TensorInfo], aliases: Mapping[str, str]) -> list[Slot]:
    """Takes the first of the target's layouts that has the version's names."""
    tried = []
    for make in target_layouts(target):
        tried.append(make())
        if not lacking(tried[-1], layout, aliases):
            return match(tried[-1], layout, aliases)
    return match(tried[0], layout, aliases)


def _read(array: Array, offset: int, out: memoryview) -> None:
    array.read(offset, np.frombuffer(out, np.uint8))


def _check_ties(update: _core.Update, slots: list[Slot]) -> None:
    first: dict[Hashable, Slot] = {}
    for slot in slots:
        other = first.setdefault(slot.identity, slot)
        if other is not slot and not update.same_bytes(other.index, slot.index):
            raise InvalidArgumentError(
                f"the target ties {other.array.info.name!r} to {slot.array.info.name!r}, "
                "and they differ in this version"
            )
