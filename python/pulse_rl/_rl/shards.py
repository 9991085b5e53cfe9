"""How a trainer's models are divided between its processes: not at all, or by FSDP2."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pulse_rl._arrays import is_distributed_tensor
from pulse_rl._errors import InvalidArgumentError, PulseError


class Shards:
    """One process, which holds everything. Where there are more, all make the same calls."""

    rank = 0
    count = 1

    def place(self, model: Any, device: torch.device) -> None:
        model.to(device)

    def drop_gathered(self, model: Any) -> None:
        """After a forward pass with no backward one, makes the parameters this rank's own again."""

    def own_rows(self, whole: Tensor) -> Tensor:
        """The rows that this rank would hold, if `whole` were a parameter."""
        rows = -(-len(whole) // self.count)
        return whole[self.rank * rows : (self.rank + 1) * rows]

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """All of it, on rank 0."""
        return tensor

    def scatter(self, whole: Tensor | None, like: Tensor) -> Tensor:
        """This rank's part of a tensor that only rank 0 gives."""
        assert whole is not None
        return whole

    def matching_passes(self, model: Any) -> AbstractContextManager[None]:
        """In this block each rank may make its own number of forward passes, with no gradient."""
        return nullcontext()


class FsdpShards(Shards):
    """Over the default process group. Each parameter is split by rows."""

    def __init__(self, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._device = device
        self._mesh = init_device_mesh(device.type, (self.count,))

    def place(self, model: Any, device: torch.device) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        kinds = model._no_split_modules or ()
        blocks = [
            module
            for name, module in model.named_modules()
            if _needs_own_block(name, module, model.dtype) or type(module).__name__ in kinds
        ]
        summed_in_f32 = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        for module in (*reversed(blocks), model):
            fully_shard(module, mesh=self._mesh, mp_policy=summed_in_f32)

    def drop_gathered(self, model: Any) -> None:
        model.reshard()

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Any) -> Tensor:
        whole: Tensor = tensor.full_tensor() if is_distributed_tensor(tensor) else tensor
        return whole.cpu() if self.rank == 0 else torch.empty(0)

    def scatter(self, whole: Tensor | None, like: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        sent = torch.empty(like.shape, dtype=like.dtype, device=self._device)
        if whole is not None:
            sent.copy_(whole)
        if is_distributed_tensor(like):
            return distribute_tensor(sent, self._mesh, like.placements)
        dist.broadcast(sent, 0)
        return sent

    @contextmanager
    def matching_passes(self, model: Any) -> Iterator[None]:
        """A pass needs every rank's shards, so a rank that is done makes passes on one token."""

        def any_is_busy(is_busy: bool) -> bool:
            return bool(self.sum(torch.tensor(int(is_busy), device=self._device)))

        def announce_pass(*_: object) -> None:
            any_is_busy(True)

        @torch.no_grad()
        def serve_the_others() -> None:
            token = torch.zeros(1, 1, dtype=torch.int64, device=self._device)
            while any_is_busy(False):
                model(input_ids=token, use_cache=False)
            self.drop_gathered(model)

        try:
            with model.register_forward_pre_hook(announce_pass, prepend=True):
                yield
        except PulseError:
            serve_the_others()
            raise
        serve_the_others()


def _needs_own_block(name: str, module: torch.nn.Module, usual: torch.dtype) -> bool:
    """FSDP2 needs one dtype in a block, but a part such as a router may stay FP32 among BF16."""

    def trained_dtypes(recurse: bool) -> set[torch.dtype]:
        return {one.dtype for one in module.parameters(recurse) if one.requires_grad}

    if trained_dtypes(recurse=False) <= {usual}:
        return False
    if len(trained_dtypes(recurse=True)) > 1:
        raise InvalidArgumentError(
            f"FSDP2 cannot shard {name}, which holds FP32 beside BF16 parameters; set "
            'model.weights = "master" and model.compute = "fp32", or train an adapter'
        )
    return True


def own_part(tensor: Any) -> Tensor:
    """This rank's memory of a tensor that may be sharded."""
    detached = tensor.detach()
    part: Tensor = detached.to_local() if is_distributed_tensor(tensor) else detached
    return part
