"""This rank's share of a model's parameters."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from pulse_rl import _core
from pulse_rl._arrays import is_distributed_tensor, wrap
from pulse_rl._arrays.array import Array
from pulse_rl._arrays.bound import BoundArrays, checksums
from pulse_rl._arrays.devices import Gpus, wait_for
from pulse_rl._arrays.torch_array import as_lanes, memory_identity
from pulse_rl._errors import InvalidArgumentError, UnsupportedError

# Saved states hold checksums that are made of pieces of this size.
_PIECE_BYTES = 64 << 20


class _NoGpus(Gpus):
    """Makes a GPU's tensors cross to the host, as any other device's do."""

    def open(self, ordinal: int) -> None:
        return None


def meshes_of(model: object) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        return []
    _reshard(model)
    sharded: list[Any] = [p for p in model.parameters() if is_distributed_tensor(p)]
    return list(dict.fromkeys(p.device_mesh for p in sharded))


class Parameters:
    """Those that require a gradient are trained. Tied ones count once, under their first name.

    A round works on the trained ones that `takes_part` accepts, whose `infos` this has.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        threads: int,
        takes_part: Callable[[torch.nn.Parameter], bool] = lambda _: True,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise InvalidArgumentError(f"model must be a torch.nn.Module, not {type(model)}")
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidArgumentError(f"optimizer must be a PyTorch one, not {type(optimizer)}")
        self._model = model
        self._optimizer = optimizer
        self._threads = threads
        self.gpus = Gpus()
        named = dict(model.named_parameters())
        self._known = list(named.values())
        self._frozen = {name: p for name, p in named.items() if not p.requires_grad}
        self.trained = _untied({name: p for name, p in named.items() if p.requires_grad})
        if not any(parameter.numel() for parameter in self.trained.values()):
            raise InvalidArgumentError("the model has no parameter that requires a gradient")
        self._in_rounds = {name: p for name, p in self.trained.items() if takes_part(p)}
        self.infos = [array.info for array in self._wrapped()]
        self.check_unchanged()

    def describe(self) -> dict[str, str]:
        """The same on every rank, whichever shard it holds."""
        return {
            name: _description(parameter) + (" frozen" if name in self._frozen else "")
            for name, parameter in {**self.trained, **self._frozen}.items()
        }

    def describe_whole(self) -> dict[str, str]:
        """The same however the model is sharded."""
        return {name: _description_of_whole(parameter) for name, parameter in self.trained.items()}

    def refuse_ddp_over(self, peers: set[int]) -> None:
        for module in self._model.modules() if len(peers) > 1 else ():
            is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
            if is_ddp and peers.issubset(dist.get_process_group_ranks(module.process_group)):  # type: ignore[arg-type]
                raise InvalidArgumentError(
                    "the model is wrapped in DistributedDataParallel over all the replicas, which "
                    "would send every gradient between them; give LoCo the plain model"
                )

    def check_unchanged(self) -> list[Array]:
        """Returns those that a round works on, wherever they now lie."""
        known = set(map(id, self._known))
        if any(id(p) not in known for g in self._optimizer.param_groups for p in g["params"]):
            raise InvalidArgumentError(
                "the optimizer holds a parameter that LoCo did not find in the model; shard or "
                "change the model first, then make the optimizer, then LoCo"
            )
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InvalidArgumentError(
                    f"{name!r} was frozen when LoCo was made; make a new one"
                )
        arrays = self._wrapped()
        for array, info in zip(arrays, self.infos, strict=True):
            if array.info != info:
                raise InvalidArgumentError(f"{info} has become {array.info} since LoCo was made")
        return arrays

    def gpu(self) -> tuple[_core.Gpu, torch.device] | None:
        """The GPU that holds all of them, if there is one and the kernels run there."""
        arrays = self._wrapped()
        devices = {device for array in arrays for device in array.devices()}
        if len(devices) != 1 or any(array.gpu_memory(self.gpus) is None for array in arrays):
            return None
        gpu = arrays[0].gpu(self.gpus)
        return None if gpu is None else (gpu, devices.pop())

    @contextmanager
    def bound(self, on_gpu: bool) -> Iterator[_core.Model]:
        """For C++, once their devices have finished with them."""
        arrays = BoundArrays(self.check_unchanged(), self.gpus if on_gpu else _NoGpus())
        wait_for(arrays.devices)
        yield arrays.native

    def mark_written(self) -> None:
        """Drops copies of the old values, and lets autograd refuse a graph built on them."""
        _reshard(self._model)
        torch.autograd.graph.increment_version(list(self.trained.values()))

    def forget_optimizer_state(self) -> None:
        """After a NaN or a huge gradient, its moments would spoil every later step."""
        self._optimizer.state.clear()

    @torch.no_grad()
    def copy_into(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.check_unchanged()
        for name, parameter in self._in_rounds.items():
            tensors[name].copy_(local_part(parameter))

    def checksums(self) -> dict[str, str]:
        self.check_unchanged()
        return {name: self._checksum(name, parameter) for name, parameter in self.trained.items()}

    def frozen_checksums(self) -> dict[str, str]:
        found = {}
        for name, parameter in self._frozen.items():
            # A quantised or offloaded tensor may have no bytes to read.
            with suppress(UnsupportedError, InvalidArgumentError):
                found[name] = self._checksum(name, parameter)
        return found

    def _checksum(self, name: str, parameter: torch.nn.Parameter) -> str:
        tensor, pieces = local_part(parameter), []
        if wrap(name, tensor).nbytes:
            whole = as_lanes(tensor.contiguous()).view(torch.uint8)
            starts = range(0, len(whole), _PIECE_BYTES)
            pieces = [wrap("piece", whole[first : first + _PIECE_BYTES]) for first in starts]
        crcs = checksums(pieces, self.gpus, self._threads)
        digests = (_core.digest([(one.info, crc)]) for one, crc in zip(pieces, crcs, strict=True))
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]

    def _wrapped(self) -> list[Array]:
        return [wrap(name, local_part(parameter)) for name, parameter in self._in_rounds.items()]


def _reshard(model: torch.nn.Module) -> None:
    """A forward pass with no backward one leaves FSDP2 using a gathered copy of the shards."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules():
        if fsdp is not None and isinstance(module, fsdp.FSDPModule):
            module.reshard()


def local_part(parameter: Any) -> torch.Tensor:
    tensor = parameter.detach()
    local: torch.Tensor = tensor.to_local() if is_distributed_tensor(tensor) else tensor
    return local


def _description_of_whole(parameter: torch.Tensor) -> str:
    return f"{str(parameter.dtype).removeprefix('torch.')}{list(parameter.shape)}"


def _description(parameter: Any) -> str:
    text = _description_of_whole(parameter)
    if is_distributed_tensor(parameter):
        text += f" as {list(parameter.placements)} over {list(parameter.device_mesh.shape)}"
    return text


def _untied(named: dict[str, torch.nn.Parameter]) -> dict[str, torch.nn.Parameter]:
    """Memory that a round wrote twice would be wrong, so it is listed once or refused."""
    locals_ = {name: local_part(parameter) for name, parameter in named.items()}
    names: dict[object, str] = {}
    for name, tensor in locals_.items():
        if not wrap(name, tensor).writable():
            raise UnsupportedError(f"{name!r} repeats its memory, as after `expand`")
        names.setdefault(memory_identity(tensor), name)
    extents = sorted(
        (str(t.device), t.data_ptr(), t.data_ptr() + t.nbytes, name)
        for name in names.values()
        if (t := locals_[name]).numel() and _fills_its_extent(t)
    )
    for (device, _, end, name), (next_device, begin, _, next_name) in pairwise(extents):
        if device == next_device and begin < end:
            raise UnsupportedError(f"{name!r} and {next_name!r} overlap without being the same")
    return {name: named[name] for name in names.values()}


def _fills_its_extent(tensor: torch.Tensor) -> bool:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 == tensor.numel()
