"""The ranks that publish together. A trainer of one process is a team of one."""

from typing import TYPE_CHECKING

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._ranks.placement import Part, is_spread
from pulse_rl._records import TensorInfo

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Team:
    collective: object | None = None
    is_leader = True

    def meet(self, call: str, cancel: _core.Cancel, failure: BaseException | None = None) -> None:
        """Raises on every rank if one has a `failure`, or has come for another call."""
        if failure is not None:
            raise failure

    def divide(
        self, parts: list[Part], cancel: _core.Cancel
    ) -> tuple[list[Part], list[TensorInfo]]:
        """Meets to publish. Returns this rank's parts and, on the leader, the model's tensors."""
        for part in parts:
            self.check_reach(part)
        return parts, [part.info for part in parts]

    def check_reach(self, part: Part) -> None:
        if is_spread(part.weight):
            raise InvalidArgumentError(
                f"{part.weight.name!r} is a DTensor; make the publisher on every rank, with "
                "group=torch.distributed.group.WORLD"
            )

    def leave(self) -> None:
        """Frees the connections."""


def join_team(group: "ProcessGroup | None", timeout: float) -> Team:
    if group is None:
        return Team()
    from pulse_rl._ranks.ranks import Ranks

    return Ranks(group, timeout)
