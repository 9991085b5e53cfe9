"""The ranks that average with this one, and the links over which all ranks vote."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from pulse_rl._arrays.array import HostBytes
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._loco.settings import LONGEST_WAIT
from pulse_rl._ranks.connect import Members, members_of
from pulse_rl._ranks.link import Link
from pulse_rl._ranks.vote import Ballot, Decide, Outcome, Tally, tally_ballots, vote

_Result = TypeVar("_Result")


class Peers:
    """A rank's peers are the ranks of `group` that hold the same shard, this one among them."""

    def __init__(self, group: dist.ProcessGroup | None, meshes: list[Any], timeout: float) -> None:
        self._timeout = timeout
        self._groups = _groups_to_link(group, meshes)
        self._links: list[Link] = []
        self._group_ranks = [0]
        self.rank = next((first.world_ranks[first.rank] for first in self._groups), 0)
        self.world_ranks = {self.rank}
        self.replica = 0
        self.shard = [list(mesh.get_coordinate() or ()) for mesh in meshes]

    @property
    def replicas(self) -> int:
        return len(self._group_ranks)

    @property
    def is_alone(self) -> bool:
        return all(len(group.world_ranks) == 1 for group in self._groups)

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received since `connect`."""
        links = self._links
        return sum(link.sent_bytes for link in links), sum(link.received_bytes for link in links)

    def connect(self) -> None:
        if not self._links:
            self._links = [Link(group, "loco", self._timeout) for group in self._groups]

    def wait_for_ever(self) -> None:
        """From now on, only a rank's death ends a wait for it."""
        for link in self._links:
            link.timeout = LONGEST_WAIT

    def find(self) -> None:
        """Learns from all the ranks which shard each holds."""

        def choose(shards: dict[int, Any]) -> None:
            listed = list(shards.values())
            if len({listed.count(shard) for shard in listed}) > 1:
                raise InvalidArgumentError("group must hold equally many ranks of every replica")
            self._group_ranks = [rank for rank, shard in enumerate(listed) if shard == self.shard]
            self.world_ranks = {list(shards)[rank] for rank in self._group_ranks}
            self.replica = self._group_ranks.index(list(shards).index(self.rank))

        self.together("making LoCo", lambda: self.shard, choose)

    def together(
        self, call: str, work: Callable[[], _Result], check: Decide | None = None
    ) -> _Result:
        """Runs `work`, and raises on every rank if it failed on any, or if `check` raises.

        `check` runs on each rank, and gets the results of the whole group.
        """
        return vote(self, call, work, check)[0]

    def gather(self, call: str, work: Callable[[], _Result]) -> dict[int, _Result]:
        """As `together`, but returns the results of the whole group, by rank in the world."""
        results: dict[int, _Result] = {}
        self.together(call, work, results.update)
        return results

    def cast(self, ballot: Ballot, tally: Tally) -> Outcome:
        if not self._links:
            return tally({self.rank: ballot})
        group, *to_other_shards = self._links
        with self._aborting_on_failure():
            outcome = group.cast(ballot, tally)
            for link in to_other_shards:
                outcome = link.cast(Ballot(ballot.call, failure=outcome.failure), tally_ballots)
        return outcome

    def exchange(self, parts: Sequence[HostBytes]) -> list[list[HostBytes]]:
        """Every peer's parts, in rank order."""
        if not self._links:
            return [list(parts)]
        with self._aborting_on_failure():
            return self._links[0].exchange(parts, self._group_ranks)

    def abort(self) -> None:
        """For when the ranks may be out of step, and one more message would be misread."""
        for link in self._links:
            link.close()

    def disconnect(self) -> None:
        for link in self._links:
            link.leave()
        self._links = []

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.abort()
            raise


def _groups_to_link(group: dist.ProcessGroup | None, meshes: list[Any]) -> list[Members]:
    """`group`, and then those that a failure must cross to reach the replica's other shards."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise InvalidArgumentError(
                "WORLD_SIZE is set, but there is no process group; call "
                "torch.distributed.init_process_group before making LoCo"
            )
        return []
    first = members_of(dist.group.WORLD if group is None else group)
    axes = [members_of(axis) for mesh in meshes for axis in mesh.get_all_groups()]
    return [first, *(axis for axis in axes if not set(axis.world_ranks) <= set(first.world_ranks))]
