"""Which of a site's ranks speaks for each part of a parameter.

Under DDP or HSDP, several ranks hold the same values. Only the first of them takes part in rounds,
and it passes the new weights on, so the site still sends and receives one message.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from pulse_rl._arrays import is_distributed_tensor
from pulse_rl._errors import UnsupportedError
from pulse_rl._loco.parameters import local_part


class Owners:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._site = (group or dist.group.WORLD) if dist.is_initialized() else None

    def owns(self, parameter: torch.nn.Parameter) -> bool:
        return all(group.rank() == 0 for group in self._holders(parameter))

    def describe(self, parameter: Any) -> list[tuple[str, int, int]]:
        """Which part of it this rank holds, however many other ranks hold the same."""
        if not is_distributed_tensor(parameter):
            return []
        mesh = parameter.device_mesh
        axes = zip(parameter.placements, mesh.shape, mesh.get_coordinate(), strict=True)
        return [
            (str(how), size, at) for how, size, at in axes if size > 1 and not how.is_replicate()
        ]

    @torch.no_grad()
    def pass_on(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Every rank must call it. It uses the training's own groups, and so their devices."""
        for parameter in parameters:
            for group in self._holders(parameter):
                own = local_part(parameter)
                dense = own.contiguous()
                dist.broadcast(dense, dist.get_global_rank(group, 0), group)
                if dense is not own:
                    own.copy_(dense)

    def _holders(self, parameter: Any) -> list[dist.ProcessGroup]:
        """The groups along which this rank's part is repeated."""
        ranks = 1 if self._site is None else self._site.size()
        if not is_distributed_tensor(parameter):
            return [self._site] if self._site is not None and ranks > 1 else []
        mesh = parameter.device_mesh
        if mesh.size() != ranks:
            raise UnsupportedError(
                f"a parameter is spread over {mesh.size()} ranks, and this site has {ranks}; give "
                "LoCo the group of the ranks that train one model together"
            )
        axes = zip(parameter.placements, mesh.get_all_groups(), strict=True)
        return [group for how, group in axes if how.is_replicate() and group.size() > 1]
