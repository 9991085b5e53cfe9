"""A worker's or validator's copy of the policy, at the version that a window names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import pulse_rl
from pulse_rl._errors import CorruptError, NotFoundError
from pulse_rl._receive.target import weights_for
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.roles.config import Config
from pulse_rl._rl.roles.windows import Window


@dataclass
class _Undo:
    """Values that `swap` trades with a tensor's, to undo one update or to redo it."""

    tensor: torch.Tensor
    indices: torch.Tensor | None  # None for the whole tensor.
    values: torch.Tensor

    @classmethod
    def before_writing(cls, tensor: torch.Tensor, indices: torch.Tensor | None) -> "_Undo":
        if indices is not None and tensor.numel() < 2**31:
            indices = indices.int()
        return cls(tensor, indices, _read(tensor, indices))

    def swap(self) -> None:
        values, self.values = self.values, _read(self.tensor, self.indices)
        if self.indices is None:
            self.tensor.copy_(values)
        else:
            self.tensor.put_(self.indices.to(self.tensor.device).long(), values.to(self.tensor))


def _read(tensor: torch.Tensor, indices: torch.Tensor | None) -> torch.Tensor:
    if indices is None:
        return tensor.to("cpu", copy=True)
    return tensor.take(indices.to(tensor.device).long()).cpu()


class PolicyCopy:
    """The model, its configuration and its tokenizer all come from the signed stream.

    With `keeps_history`, it keeps the old values of what each update changed. Going back to a
    version that it has held, and forward again, then takes no download.
    """

    def __init__(self, config: Config, folder: Path, window: Window, keeps_history: bool) -> None:
        stream, trust = config.stream, config.trainer_key_file
        with pulse_rl.Puller(
            stream, folder, trust=trust, stream_id=window.run, accept_new_stream=True
        ) as puller:
            puller.pull(version=window.version)
        with config.naming_keys():
            settings = replace(config.settings.model, weights=window.rules.weights)
            self.policy = Policy(folder, settings, trainable=False)
        self._subscriber = pulse_rl.Subscriber(
            stream, trust=trust, stream_id=window.run, target=self.policy.stored
        )
        self._keeps_history = keeps_history
        self._versions: list[int] = []  # Those that it can return to with no download, in order.
        self._undos: list[list[_Undo]] = []  # Between each of them and the next.
        self._position = 0

    @property
    def version(self) -> int | None:
        return self._versions[self._position] if self._versions else None

    def move_to(self, window: Window) -> None:
        if window.version == self.version:
            return
        try:
            if window.version in self._versions:
                self._seek(self._versions.index(window.version))
            else:
                self._seek(len(self._undos))
                self._download(window)
        finally:
            self.policy.refresh()

    def earlier_versions(self) -> list[int]:
        """Those that it can go `back_at`, oldest first."""
        return self._versions[: self._position]

    @contextmanager
    def back_at(self, version: int) -> Iterator[None]:
        position = self._position
        try:
            self._seek(self._versions.index(version))
            self.policy.refresh()
            yield
        finally:
            self._seek(position)
            self.policy.refresh()

    def load_through(self, earlier: Sequence[Window], window: Window) -> Iterator[Window]:
        """Loads each new version of `earlier`, and then that of `window`. Yields after each."""
        for other in earlier:
            newest = self._versions[-1] if self._versions else -1
            if newest < other.version < window.version:
                try:
                    self.move_to(other)
                except (CorruptError, NotFoundError):
                    continue  # A later version may have a route of its own.
                yield other
        if window.version != self.version:
            self.move_to(window)
            yield window

    def forget_before(self, version: int) -> None:
        while self._position > 0 and self._versions[0] < version:
            del self._versions[0], self._undos[0]
            self._position -= 1

    def live_digest(self) -> str:
        return pulse_rl.digest(self.policy.stored)

    def close(self) -> None:
        self._subscriber.close()

    def _seek(self, position: int) -> None:
        while self._position != position:
            step = 1 if position > self._position else -1
            for undo in self._undos[min(self._position, self._position + step)]:
                undo.swap()
            self._position += step

    def _download(self, window: Window) -> None:
        with self._subscriber.stage(version=window.version, timeout=0) as update:
            if update.digest != window.digest:
                raise CorruptError(f"version {window.version} is not what its window says")
            continues = (
                self._keeps_history
                and self._subscriber.version is not None
                and self._subscriber.version == self.version
                and self._subscriber.version < window.version
            )
            versions, undos = [], []
            if continues:
                versions, undos = self._versions, [*self._undos, list(self._old_values(update))]
            self._versions, self._undos, self._position = [], [], 0  # In case the write fails.
            update.apply_to(self.policy.stored)
        self._versions, self._undos, self._position = [*versions, window.version], undos, len(undos)

    def _old_values(self, update: pulse_rl.Update) -> Iterator[_Undo]:
        weights = weights_for(self.policy.stored, update.layout, update.aliases)
        stored = {update.aliases.get(name, name): weight for name, weight in weights.items()}
        for change in update.changes(framework="torch"):
            indices = change.indices if isinstance(change, pulse_rl.SparseChange) else None
            yield _Undo.before_writing(stored[change.name].inputs[0].detach(), indices)
