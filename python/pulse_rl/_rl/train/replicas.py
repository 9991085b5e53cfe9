"""The processes that torchrun started for one run, each with a whole model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pulse_rl._errors import PulseError


@dataclass(frozen=True)
class Replicas:
    rank: int
    count: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> "Replicas":
        names = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}
        return cls(*(int(os.environ.get(name) or default) for name, default in names.items()))

    @contextmanager
    def connected(self, timeout: float) -> Iterator[None]:
        if self.count == 1:
            yield
            return
        import torch.distributed as dist
        from torch._C._distributed_c10d import PrefixStore
        from torch.distributed.rendezvous import rendezvous

        wait = timedelta(seconds=timeout)
        try:
            store, _, _ = next(rendezvous("env://", timeout=wait))
            # torchrun keeps its store across restarts, with the dead processes' addresses in it.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            dist.init_process_group(
                "gloo",
                store=PrefixStore(f"pulse-train/{attempt}", store),
                rank=self.rank,
                world_size=self.count,
                timeout=wait,
            )
        except (RuntimeError, ValueError) as error:
            raise PulseError(
                f"cannot reach the other {self.count - 1} replica(s): {error}"
            ) from None
        try:
            yield
        finally:
            dist.destroy_process_group()

    def gather(self, value: Any) -> list[Any]:
        """Every replica's value, once all have called this."""
        if self.count == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.count
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise PulseError(f"another replica has stopped or does not answer: {error}") from None
        return values
