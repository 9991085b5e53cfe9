"""NumPy arrays."""

from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from pulse_rl._arrays.array import Array, HostBytes, Memory
from pulse_rl._arrays.dtypes import is_packed, library_dtype, stored_dtype
from pulse_rl._records import Tensor, TensorInfo


def numpy_dtype(stored: str) -> np.dtype[Any]:
    name = "uint8" if is_packed(stored) else str(library_dtype(stored))
    return np.dtype(getattr(ml_dtypes, name, name))


class NumpyArray(Array):
    def __init__(self, name: str, array: NDArray[Any], cast: str | None) -> None:
        own = stored_dtype(array.dtype.newbyteorder("="), name)
        super().__init__(TensorInfo(name, cast or own, array.shape))
        self._array = array
        self._dtype = numpy_dtype(self.info.dtype)

    @classmethod
    def of_bytes(cls, info: TensorInfo, data: HostBytes) -> "NumpyArray":
        """Only for reading in place, which works for a dtype that NumPy lacks too."""
        array = cls(info.name, data, None)
        array.info = info
        return array

    def memory(self) -> Memory | None:
        if self._array.dtype != self._dtype or not self._array.flags.c_contiguous:
            return None
        return self._array.reshape(-1).view(np.uint8)

    def storage(self) -> object:
        return self._array.base if isinstance(self._array.base, np.ndarray) else self._array

    def tensor(self) -> Tensor:
        return self._array.astype(self._dtype, copy=False)

    def identity(self) -> Hashable:
        array = self._array
        return (array.ctypes.data, array.shape, array.strides, array.dtype) if array.size else self

    def writable(self) -> bool:
        array = self._array
        repeats = any(
            n > 1 and step == 0 for n, step in zip(array.shape, array.strides, strict=True)
        )
        return array.flags.writeable and not (repeats and array.size > 0)

    def wants_pinned_memory(self) -> bool:
        return False

    def read(self, offset: int, out: HostBytes) -> None:
        for block, part in self._blocks(np.atleast_1d(self._array), offset, len(out)):
            out[part].view(self._dtype).reshape(block.shape)[...] = block

    def write(self, offset: int, data: HostBytes) -> None:
        for block, part in self._blocks(self._lanes(), offset, len(data)):
            block[...] = self._as_lanes(data[part]).reshape(block.shape)

    def scatter(self, indices: NDArray[np.int64], values: HostBytes) -> None:
        lanes = self._lanes()
        lanes[np.unravel_index(indices, lanes.shape)] = self._as_lanes(values)

    def _lanes(self) -> NDArray[Any]:
        return np.atleast_1d(self._array).view(f"u{self.lane_bytes}")

    def _as_lanes(self, data: HostBytes) -> NDArray[Any]:
        """Integers, so that no NaN is altered, in the byte order of the array."""
        return (
            data.view(self._dtype).astype(self._array.dtype, copy=False).view(f"u{self.lane_bytes}")
        )
