"""Hands arrays to C++ where they are."""

import weakref
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from pulse_rl import _core
from pulse_rl._arrays.array import Array
from pulse_rl._arrays.devices import Gpus, wait_for


class Access:
    """Reads and writes an array that C++ cannot reach, for as long as the array lives."""

    def __init__(self, array: Array) -> None:
        self._array = weakref.proxy(array)

    def read(self, offset: int, out: memoryview) -> None:
        self._array.read(offset, np.frombuffer(out, np.uint8))

    def write(self, offset: int, data: memoryview) -> None:
        self._array.write(offset, np.frombuffer(data, np.uint8))

    def scatter(self, indices: memoryview, values: memoryview) -> None:
        self._array.scatter(np.frombuffer(indices, np.int64), np.frombuffer(values, np.uint8))


class BoundArrays:
    """`native` points into the arrays, so keep this, or their memory, while it is in use."""

    def __init__(self, arrays: Iterable[Array], gpus: Gpus) -> None:
        self.arrays = list(arrays)
        self.on_host: list[Array] = []
        accesses: dict[Hashable, Access] = {}
        tensors = []
        for array in self.arrays:
            host, gpu = array.in_place(gpus)
            access = None
            if host is not None:
                self.on_host.append(array)
            elif gpu is None:
                access = accesses.setdefault(array.identity(), Access(array))
            tensors.append((array.info, host, gpu, access))
        self.native = _core.Model(tensors)
        self.needs_arrays = bool(accesses)  # Whether their memory alone is not enough.
        self.devices = {device for array in self.arrays for device in array.devices()}

    def may_overlap(self) -> bool:
        """Whether writing an array through its library could change one that C++ checks ahead."""
        if not self.needs_arrays:
            return False
        storages = {id(storage): storage for storage in (a.storage() for a in self.on_host)}
        return any(id(a.storage()) in storages for a in self.arrays if a.memory() is None)


def checksums(arrays: Sequence[Array], gpus: Gpus, threads: int = 0) -> list[int]:
    """The CRCs that a digest is made of, each taken on its array's own device."""
    bound = BoundArrays(arrays, gpus)
    wait_for(bound.devices)
    return _core.crcs(bound.native, threads)
