"""A worker's or validator's copy of the policy, at the version that a window names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import pulse_rl
from pulse_rl._errors import CorruptError, NotFoundError
from pulse_rl._receive.target import weights_for
from pulse_rl._rl.nodes.config import Config
from pulse_rl._rl.nodes.windows import Window
from pulse_rl._rl.policy import Policy


@dataclass
class _Undo:
    """What a tensor holds on the other side of one update: at `indices`, or everywhere."""

    tensor: torch.Tensor
    indices: torch.Tensor | None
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


class Replica:
    """The model, its configuration and its tokenizer all come from the signed stream.

    With `goes_back`, it keeps the old values of what each update changed. Going back to a version
    that it has held, and forward again, then takes no download.
    """

    def __init__(self, config: Config, folder: Path, window: Window, goes_back: bool) -> None:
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
        self._goes_back = goes_back
        self._versions: list[int] = []  # Those within reach, in order.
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
                self._travel(self._versions.index(window.version))
            else:
                self._travel(len(self._undos))
                self._download(window)
        finally:
            self.policy.refresh()

    def walk_to(self, window: Window, stops: Sequence[Window]) -> Iterator[Window]:
        """Moves there by way of each newer version in `stops`, and yields each as it holds it."""
        for stop in stops:
            newest = self._versions[-1] if self._versions else -1
            if newest < stop.version < window.version:
                try:
                    self.move_to(stop)
                except (CorruptError, NotFoundError):
                    continue  # A later version may have a route of its own.
                yield stop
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

    def _travel(self, position: int) -> None:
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
                self._goes_back
                and self._subscriber.version is not None
                and self._subscriber.version == self.version
                and self._subscriber.version < window.version
            )
            versions, undos = [], []
            if continues:
                versions, undos = self._versions, [*self._undos, list(self._old_values(update))]
            self._versions, self._undos, self._position = [], [], 0  # Should the write fail.
            update.apply_to(self.policy.stored)
        self._versions, self._undos, self._position = [*versions, window.version], undos, len(undos)

    def _old_values(self, update: pulse_rl.Update) -> Iterator[_Undo]:
        weights = weights_for(self.policy.stored, update.layout, update.aliases)
        stored = {update.aliases.get(name, name): weight for name, weight in weights.items()}
        for change in update.changes(framework="torch"):
            indices = change.indices if isinstance(change, pulse_rl.SparseChange) else None
            yield _Undo.before_writing(stored[change.name].inputs[0].detach(), indices)
