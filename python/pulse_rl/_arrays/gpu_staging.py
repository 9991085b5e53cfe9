"""The bounded buffer on a GPU that tensors cross when they are cast, strided or short-lived."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from pulse_rl import _core
from pulse_rl._arrays import devices
from pulse_rl._arrays.array import Array
from pulse_rl._arrays.torch_array import TorchArray


class GpuStaging:
    """PyTorch fills it, so a cast is exactly its own. It is also PyTorch's memory, which training
    has back as soon as the version is read.
    """

    def __init__(self, gpu: _core.Gpu, buffer: torch.Tensor) -> None:
        self._gpu = gpu
        self._buffer = buffer
        self._planned: dict[Hashable, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)

    @classmethod
    def make(cls, gpu: _core.Gpu, array: Array, capacity: int) -> "GpuStaging | None":
        """On the array's device. None if that has no room."""
        (device,) = array.devices()
        try:
            return cls(gpu, torch.empty(capacity, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError:
            return None

    def plan_copy(self, array: Array, offset: int, size: int, place: int) -> _core.GpuMemory:
        """Where `size` of the array's bytes from `offset` will be: at `place` in the buffer."""
        assert isinstance(array, TorchArray)
        for to, source in array.blocks_into(offset, self._buffer[place : place + size]):
            plain = source.is_contiguous() and not source.is_conj() and not source.is_neg()
            self._planned[source.dtype, to.dtype, plain].append((to, source))
        return _core.GpuMemory(self._gpu, devices.cuda_address(self._buffer) + place, [])

    def start_copies(self) -> set[torch.device]:
        """Returns the device to wait for, if there were any."""
        planned, self._planned = self._planned, defaultdict(list)
        for pairs in planned.values():
            # Plain tensors of the same dtypes share launches.
            torch._foreach_copy_([to for to, _ in pairs], [source for _, source in pairs])
        return {self._buffer.device} if planned else set()
