"""Theta, the momentum and the error buffer, on the host or on the model's GPU."""

import logging
import math

import numpy as np
import torch

from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._arrays.devices import wait_for
from pulse_rl._errors import UnsupportedError, first_line
from pulse_rl._loco.parameters import Parameters
from pulse_rl._loco.settings import Settings, new_replica
from pulse_rl._loco.state import BUFFERS, Tensors

# The optimizer's state, the gradients and the activations are yet to be allocated.
_MOST_OF_FREE_MEMORY = 0.25


class Buffers:
    """`native` does a round's arithmetic where the buffers are."""

    def __init__(
        self,
        parameters: Parameters,
        settings: Settings,
        place: tuple[int, int],
        threads: int,
        on_gpu: bool | None,
    ) -> None:
        """`place` is this replica's number, and the number of replicas."""
        self._infos = parameters.infos
        self._on_gpu: torch.Tensor | None = None
        if on_gpu is not False and self._infos:
            try:
                self._on_gpu = _zeros_on_gpu(parameters, must=bool(on_gpu))
                if self._on_gpu is not None:
                    memory = wrap("state", self._on_gpu).gpu_memory(parameters.gpus)
                    self.native = new_replica(self._infos, settings, *place, threads, memory)
                    return
            except (UnsupportedError, torch.OutOfMemoryError) as error:
                problem = f"LoCo cannot keep its state on the GPU: {first_line(error)}"
                if on_gpu:
                    raise UnsupportedError(problem) from None
                self._on_gpu = None
                self.native = new_replica(self._infos, settings, *place, threads)
                logging.getLogger("pulse_rl").warning("%s; weights will cross to the host", problem)
                return
        self.native = new_replica(self._infos, settings, *place, threads)

    @property
    def on_gpu(self) -> bool:
        return self._on_gpu is not None

    def tensors(self) -> dict[str, Tensors]:
        """Views, by buffer and parameter, of which `torch.save` writes no byte twice."""
        views = [self._views(tensor) for tensor in range(len(self._infos))]
        return {
            buffer: {
                info.name: three[position].view(info.shape)
                for info, three in zip(self._infos, views, strict=True)
            }
            for position, buffer in enumerate(BUFFERS)
        }

    def _views(self, tensor: int) -> list[torch.Tensor]:
        if self._on_gpu is None:
            return [torch.from_numpy(np.asarray(array)) for array in self.native.state(tensor)]
        start, size = self.native.state_start(tensor), math.prod(self._infos[tensor].shape)
        return list(self._on_gpu.view(len(BUFFERS), -1)[:, start : start + size])


def _zeros_on_gpu(parameters: Parameters, must: bool) -> torch.Tensor | None:
    found = parameters.gpu()
    if found is None:
        if must:
            raise UnsupportedError("the parameters are not all on one GPU that runs the kernels")
        return None
    gpu, device = found
    floats = _core.LocoReplica.state_floats(parameters.infos)
    if not must and 4 * floats > _MOST_OF_FREE_MEMORY * _core.gpu_free_bytes(gpu):
        raise UnsupportedError(
            f"its {4 * floats / 1e9:.2g} GB are over a quarter of the free memory, which "
            "state_on_gpu=True would allow"
        )
    zeros = torch.zeros(floats, dtype=torch.float32, device=device)
    wait_for([device])
    return zeros
