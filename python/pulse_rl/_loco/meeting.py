"""How the ranks of a group find a corner of its store that nobody has used.

torchrun keeps one store through its restarts, so a key may be that of a dead process. Each rank
therefore asks under a random name, and rank 0 answers until all have confirmed.
"""

import secrets
import time
from collections.abc import Callable

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from pulse_rl._errors import UnavailableError


def meet(group: dist.ProcessGroup, timeout: float) -> Store:
    store = PrefixStore("pulse/loco", group.get_group_store())
    world_ranks = dist.get_process_group_ranks(group)
    name = secrets.token_hex(8)
    if group.rank() == 0:
        absent = world_ranks[1:]

        def answer() -> list[int]:
            absent[:] = [rank for rank in absent if not store.check([f"confirmed/{name}/{rank}"])]
            for rank in absent:
                if store.check([f"question/{rank}"]):
                    store.set(f"answer/{store.get(f'question/{rank}').decode()}", name)
            return absent

        _wait_for(answer, timeout)
        store.set(f"complete/{name}", "")
        return PrefixStore(name, store)

    store.set(f"question/{dist.get_rank()}", name)
    _wait_for(lambda: [] if store.check([f"answer/{name}"]) else world_ranks[:1], timeout)
    corner = store.get(f"answer/{name}").decode()
    store.set(f"confirmed/{corner}/{dist.get_rank()}", "")

    def unconfirmed() -> list[int]:
        if store.check([f"complete/{corner}"]):
            return []
        late = [rank for rank in world_ranks[1:] if not store.check([f"confirmed/{corner}/{rank}"])]
        return late or world_ranks[:1]

    _wait_for(unconfirmed, timeout)
    return PrefixStore(corner, store)


def _wait_for(absent: Callable[[], list[int]], timeout: float) -> None:
    deadline, pause = time.monotonic() + timeout, 0.002
    while ranks := absent():
        if time.monotonic() > deadline:
            raise UnavailableError(
                f"rank {ranks[0]} did not join within {timeout:g} s; every rank must make LoCo, "
                "and enter its block, together with the others"
            )
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)
