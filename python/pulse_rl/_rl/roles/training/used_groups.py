"""What a trainer must know after a crash, beside its checkpoint: which groups it has trained on.

A step's groups are written here before it changes any weight. If the step is then lost, they stay
used.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from pulse_rl._rl.roles.training.buffer import GroupId
from pulse_rl._rl.roles.training.state_files import read_state_file, write_state_file

_WindowWorkerGroup = Annotated[str, msgspec.Meta(pattern=r"^[0-9]+/[^/]+/[0-9]+$")]


class UsedGroups(NamedTuple):
    run: str
    uses: Mapping[GroupId, int]


@dataclass(frozen=True)
class _Stored:
    run: str
    uses: dict[_WindowWorkerGroup, int]


def read_used_groups(file: Path) -> UsedGroups | None:
    if (stored := read_state_file(file, _Stored)) is None:
        return None
    uses = {}
    for name, count in stored.uses.items():
        window, worker, group = name.split("/")
        uses[GroupId(int(window), worker, int(group))] = count
    return UsedGroups(stored.run, uses)


def write_used_groups(file: Path, used: UsedGroups) -> None:
    uses = {"/".join(map(str, name)): count for name, count in used.uses.items()}
    write_state_file(file, _Stored(used.run, uses))
