"""Tells whether a target still has the tensors that it had, far faster than naming them again.

This runs in the engine's pause, so every loop over tensors is one of Python's built-ins.
"""

import sys
import weakref
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any

import numpy as np

from pulse_rl._arrays import wrap
from pulse_rl._arrays.array import Array
from pulse_rl._errors import PulseError
from pulse_rl._model.names import is_module

_CHILDREN, _PARAMETERS, _BUFFERS = map(attrgetter, ("_modules", "_parameters", "_buffers"))
_FORM = attrgetter("shape", "dtype")
_WRITES = attrgetter("_version")


class Snapshot:
    """It keeps no tensor alive."""

    def __init__(self, names: list[Hashable], values: list[Any], used: list[bool]) -> None:
        self._names = names
        self._types = list(map(type, values))
        self._used = used
        tensors = list(compress(values, used))
        self._is_numpy = isinstance(tensors[0], np.ndarray)
        self._arrays = list(map(weakref.ref, tensors)) if self._is_numpy else []
        self._facts = [] if self._is_numpy else _facts(tensors)
        # PyTorch counts the writes to every tensor but those made in inference mode.
        self._counted = [not self._is_numpy and not tensor.is_inference() for tensor in tensors]
        self._writes = self._count_writes(tensors)

    @classmethod
    def take(cls, target: object, arrays: Iterable[Array]) -> "Snapshot | None":
        """None unless the target is a module or dict, whose tensors of one library hold `arrays`."""
        if not is_module(target) and not isinstance(target, Mapping):
            return None
        names, values = _walk(target)
        storages = {id(storage): storage for storage in (array.storage() for array in arrays)}
        found = [id(_storage_of(value)) for value in values]
        used = [key in storages for key in found]
        libraries = {isinstance(value, np.ndarray) for value in compress(values, used)}
        if len(libraries) != 1 or not storages.keys() <= set(found):
            return None
        return cls(names, values, used)

    def compare(self, target: object) -> tuple[bool, bool]:
        """Whether the tensors are the same, and whether PyTorch has written to any since the last
        time that this was asked.
        """
        if not is_module(target) and not isinstance(target, Mapping):
            return False, False
        names, values = _walk(target)
        if names != self._names or list(map(type, values)) != self._types:
            return False, False
        tensors = list(compress(values, self._used))
        if self._is_numpy:
            return all(map(is_, tensors, map(weakref.ref.__call__, self._arrays))), False
        try:
            same, writes = _facts(tensors) == self._facts, self._count_writes(tensors)
        except RuntimeError:  # A tensor was replaced by one with no memory or no count of its own.
            return False, False
        earlier, self._writes = self._writes, writes
        return same, writes != earlier

    def _count_writes(self, tensors: list[Any]) -> list[int]:
        return list(map(_WRITES, compress(tensors, self._counted)))


def _walk(target: Any) -> tuple[list[Hashable], list[Any]]:
    """All that decides the tensors' names, and the tensors."""
    if isinstance(target, Mapping):
        return list(target), list(target.values())
    names: list[Hashable] = []
    values: list[Any] = []
    level = [target]
    while level:
        children = list(map(_CHILDREN, level))
        tables = [*map(_PARAMETERS, level), *map(_BUFFERS, level)]
        names += chain(
            map(len, children), map(len, tables), *map(chain.from_iterable, (children, tables))
        )
        values += chain.from_iterable(table.values() for table in tables if table)
        level = [m for table in children if table for m in table.values() if m is not None]
    return names, values


def _facts(tensors: list[Any]) -> list[object]:
    tensor = sys.modules["torch"].Tensor
    return [*map(tensor.data_ptr, tensors), *map(tensor.stride, tensors), *map(_FORM, tensors)]


def _storage_of(value: Any) -> object:
    try:
        return wrap("", value).storage()
    except PulseError:
        return None
