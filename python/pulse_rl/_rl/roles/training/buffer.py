"""The trainer's replay buffer. It holds no tensors, and does no I/O."""

import heapq
import math
import random
import threading
from collections.abc import Collection, Mapping
from typing import Generic, NamedTuple, TypeVar

from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.settings import BufferSettings

_Group = TypeVar("_Group")


class GroupId(NamedTuple):
    window: int
    worker: str
    group: int


class Drawn(NamedTuple):
    id: GroupId
    age: int  # In windows.
    is_new: bool


class ReplayBuffer(Generic[_Group]):
    """`uses` is how often each group was trained on before a restart."""

    def __init__(self, settings: BufferSettings, uses: Mapping[GroupId, int]) -> None:
        self._settings = settings
        self._groups: dict[GroupId, _Group] = {}
        self._uses = dict(uses)  # Outlives a group, until its window closes.
        self._newest = self._oldest = 0
        self._random = random.Random()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._groups)

    def uses(self) -> dict[GroupId, int]:
        with self._lock:
            return dict(self._uses)

    def add(self, groups: Mapping[GroupId, _Group]) -> None:
        """When it is full, those that are least likely to be drawn go first."""
        with self._lock:
            for name, group in groups.items():
                if name.window >= self._oldest and self._uses.get(name, 0) < self._settings.uses:
                    self._groups[name] = group
            excess = len(self._groups) - self._settings.groups
            for name in heapq.nlargest(excess, self._groups, key=self._age_plus_uses):
                del self._groups[name]

    def withdraw(self, upload_id: UploadId, keep: Collection[int]) -> None:
        """Removes an upload's groups, except those in `keep`."""
        with self._lock:
            for name in [n for n in self._groups if n[:2] == upload_id and n.group not in keep]:
                del self._groups[name]

    def withdraw_worker(self, worker: str) -> None:
        with self._lock:
            self._groups = {name: g for name, g in self._groups.items() if name.worker != worker}

    def advance(self, oldest: int, newest: int) -> None:
        """Evicts the groups of closed windows."""
        with self._lock:
            self._oldest, self._newest = oldest, newest
            self._groups = {name: g for name, g in self._groups.items() if name.window >= oldest}
            self._uses = {name: n for name, n in self._uses.items() if name.window >= oldest}

    def draw(self, count: int) -> dict[Drawn, _Group]:
        """Distinct groups, each with the weight decay ** (age + uses); none if too few wait."""
        with self._lock:
            if len(self._groups) < count:
                return {}
            log_decay = math.log(self._settings.decay)

            def gumbel_score(name: GroupId) -> float:
                noise = -math.log(max(self._random.expovariate(1), 1e-300))
                return self._age_plus_uses(name) * log_decay + noise

            batch = {}
            for name in heapq.nlargest(count, self._groups, key=gumbel_score):
                uses = self._uses[name] = self._uses.get(name, 0) + 1
                batch[Drawn(name, self._newest - name.window, uses == 1)] = self._groups[name]
                if uses == self._settings.uses:
                    del self._groups[name]
            return batch

    def _age_plus_uses(self, name: GroupId) -> int:
        return self._newest - name.window + self._uses.get(name, 0)
