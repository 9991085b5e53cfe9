"""Writes updates into a live model, and tracks what that model holds.

C++ writes a model that is contiguous in host memory. Any other, as on a GPU, is written here
through a bounded buffer.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from pulse_rl import _core
from pulse_rl._arrays.array import Array, Memory
from pulse_rl._arrays.staging import Staging
from pulse_rl._model.source import target_layouts
from pulse_rl._target import Slot, lacking, match, target_array
from pulse_rl.errors import InvalidArgumentError, WrongBaseError
from pulse_rl.records import TensorInfo, Weights

Base: TypeAlias = Literal["mirror", "target", "none"]

_logger = logging.getLogger("pulse_rl")
BUFFER_BYTES = 32 << 20
_SPARSE_WINDOW_BYTES = 64 << 20


def sparse_windows(size: int) -> Iterator[tuple[int, int]]:
    """The ranges of a tensor's bytes whose changes are taken at once."""
    for begin in range(0, size, _SPARSE_WINDOW_BYTES):
        yield begin, min(size, begin + _SPARSE_WINDOW_BYTES)


class Writer:
    def __init__(self, base: Base, target: "Weights | None") -> None:
        self.version: int | None = None
        self._base = base
        if isinstance(target, Iterator):
            target = list(target)
        self._target = target
        self._staging = Staging(BUFFER_BYTES)
        self._layout = 0  # Which of the target's layouts the stream is in.
        self._base_arrays: list[Array] = []
        # Of what sparse changes build on, by name, where C++ cannot check that.
        self._fingerprints: dict[str, int] = {}
        self.base_tensors()  # Refuses a target that cannot serve.

    def base_tensors(self) -> list[tuple[TensorInfo, Memory | None, object]]:
        if self._target is None:
            return []
        weights = target_layouts(self._target)[self._layout]()
        self._base_arrays = [target_array(weight) for weight in weights.values()]
        return [(array.info, array.memory(), partial(_read, array)) for array in self._base_arrays]

    def note_staged(self) -> None:
        arrays, self._base_arrays = self._base_arrays, []
        if any(array.memory() is None for array in arrays):
            self._fingerprints = {array.info.name: array.fingerprint() for array in arrays}

    def apply(
        self,
        subscriber: _core.Subscriber,
        update: _core.Update,
        layout: Sequence[TensorInfo],
        aliases: Mapping[str, str],
        target: Weights,
    ) -> None:
        slots = self._match(target, layout, aliases)
        _check_ties(update, slots)
        in_place = [
            (slot.array.info, memory)
            for slot in slots
            if (memory := slot.array.memory()) is not None
        ]
        try:
            if len(in_place) == len(slots):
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

    def _match(
        self, target: Weights, layout: Sequence[TensorInfo], aliases: Mapping[str, str]
    ) -> list[Slot]:
        layouts = target_layouts(target)
        preferred = weights = layouts[0]()
        choice = 0
        if len(layouts) > 1 and lacking(preferred, layout, aliases):
            choice, weights = 1, layouts[1]()
            if lacking(weights, layout, aliases):
                choice, weights = 0, preferred
        if target is self._target:
            self._layout = choice
        return match(weights, layout, aliases)

    def _write(self, update: _core.Update, slots: list[Slot]) -> None:
        # With the target as the base, a copy is made from a tensor before that one changes.
        remade = [slot for slot in slots if slot.is_copy and self._base == "target"]
        distinct = {s.array.identity(): s for s in slots if s not in remade}.values()
        as_expected = all(
            self._fingerprints.get(slot.array.info.name) == slot.array.fingerprint()
            for slot in distinct
            if update.change(slot.index) != "whole" or self._base == "target"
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


def _read(array: Array, offset: int, out: memoryview) -> None:
    array.read(offset, np.frombuffer(out, np.uint8))


def _check_ties(update: _core.Update, slots: list[Slot]) -> None:
    first: dict[Hashable, Slot] = {}
    for slot in slots:
        other = first.setdefault(slot.array.identity(), slot)
        if other is not slot and not update.same_bytes(other.index, slot.index):
            raise InvalidArgumentError(
                f"the target ties {other.array.info.name!r} to {slot.array.info.name!r}, "
                "and they differ in this version"
            )
