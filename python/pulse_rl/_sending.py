"""Reads a trainer's weights into one version."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._arrays.array import Array
from pulse_rl._arrays.staging import Staging
from pulse_rl._feeding import Feeder
from pulse_rl._model.casting import Casting
from pulse_rl._model.names import as_pair
from pulse_rl._model.side_files import edit_config
from pulse_rl._model.source import read_source
from pulse_rl._model.weight import Workspace
from pulse_rl._sharding.placement import Part, locate, sends_unplanned
from pulse_rl._sharding.team import Team
from pulse_rl.errors import InvalidArgumentError
from pulse_rl.records import Tensor, TensorInfo, Weights
from pulse_rl.transforms import Transform, TransformFunction


@dataclass
class Sender:
    casting: Casting
    transform: TransformFunction | None
    files: dict[str, bytes]
    merge_adapters: bool
    staging: Staging
    team: Team

    def send(
        self,
        publisher: _core.Publisher,
        weights: Weights,
        aliases: Mapping[str, str],
        version: _core.VersionOptions,
        cancel: _core.Cancel,
    ) -> _core.Receipt | None:
        reading = _Reading(self, weights, aliases, cancel)
        try:
            draft = publisher.begin(version, reading.shards, cancel)
        except Exception:
            reading.drain()
            raise
        if draft is None:
            reading.drain()
            return None
        try:
            reading.feed(Feeder(draft, self.staging))
            packaging = reading.packaging()
        except BaseException as error:
            try:
                if isinstance(error, Exception):
                    reading.drain()
                else:
                    cancel.cancel()
            finally:
                draft.abandon(f"{type(error).__name__}: {error}")
            raise
        return draft.finish(*packaging)


class _Reading:
    """One pass over the weights."""

    def __init__(
        self, sender: Sender, weights: Weights, aliases: Mapping[str, str], cancel: _core.Cancel
    ) -> None:
        self._sender = sender
        self._space = Workspace()
        self._tensors: list[TensorInfo] = []  # The model's, before any transform.
        self._mine: set[int] | None = None
        self.shards: list[tuple[TensorInfo, int, int]] | None = None
        try:
            self._source = read_source(weights, sender.casting, sender.merge_adapters)
            self._source.aliases.update(aliases)
            parts: Iterable[Part] = self._locate()
            if isinstance(self._source.weights, list):
                parts = list(parts)
        except Exception as error:
            sender.team.meet("publish", cancel, failure=error)
            raise
        if isinstance(parts, list):
            mine, self._tensors = sender.team.divide([p for p in parts if p.is_held], cancel)
            self._mine = set(map(id, mine))
            if sender.transform is None:
                self.shards = [(part.info, part.begin, part.end) for part in mine]
        else:
            sender.team.meet("publish an iterator", cancel)
        # A transform's aliases are those of what comes out of it.
        self._aliases = dict(self._source.aliases) if sender.transform is None else {}
        self._turns = self._gather(parts)

    def feed(self, feeder: Feeder) -> None:
        for part in self._turns:
            if self._mine is None:
                self._sender.team.check_reach(part)
                self._tensors.append(part.info)
                if not part.is_held or not sends_unplanned(part):
                    continue
            elif id(part) not in self._mine:
                continue
            array = part.array(self._space)
            if self._sender.transform is None:
                lasting = self._mine is not None and part.local is not None
                feeder.add(array, part.info, part.begin, lasting)
            else:
                self._feed_transformed(feeder, self._sender.transform, array)
        feeder.flush()

    def drain(self) -> None:
        """Goes through the remaining gathers, the iterator's too, in which other ranks wait."""
        with suppress(Exception):
            for _ in self._turns:
                pass

    def packaging(self) -> tuple[dict[str, str], dict[str, bytes], str]:
        source, sender = self._source, self._sender
        if not sender.team.is_leader:
            return self._aliases, {}, source.stem
        if not self._tensors and sender.team.collective is None:
            raise InvalidArgumentError("there are no tensors to publish; was an iterator used up?")
        entries: Mapping[str, object] = {}
        if isinstance(sender.transform, Transform):
            stored = {info.name: info for info in self._tensors}
            tied = [stored[to]._replace(name=n) for n, to in source.aliases.items() if to in stored]
            entries = sender.transform.configure([*self._tensors, *tied])
        dtype = source.dtype or sender.casting.dtype
        return self._aliases, edit_config(source.files | sender.files, dtype, entries), source.stem

    def _locate(self) -> Iterator[Part]:
        whole = self._sender.transform is not None
        for weight in self._source.weights:
            part = None if weight.name in self._source.aliases else locate(weight, whole)
            if part is not None:
                yield part

    def _gather(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            if part.local is None:
                self._space.load(part.weight.inputs)
            yield part
            if self._mine is None:
                self._space.load(())  # An iterator may refill the tensor that it just gave.

    def _feed_transformed(self, feeder: Feeder, transform: TransformFunction, array: Array) -> None:
        tensor, name = array.tensor(), array.info.name
        tied = [alias for alias, stored in self._source.aliases.items() if stored == name]
        unchanged: str | None = None  # The name under which the tensor itself came out.
        for given in (name, *tied):
            for new_name, new_tensor in _outputs(transform, given, tensor):
                if new_tensor is tensor and unchanged is not None and given != name:
                    self._aliases[new_name] = unchanged
                    continue
                if new_tensor is tensor:
                    unchanged = new_name
                output = wrap(new_name, new_tensor)
                feeder.add(output, output.info, 0, lasting=False)


def _outputs(
    transform: TransformFunction, name: str, tensor: Tensor
) -> Iterator[tuple[str, Tensor]]:
    outputs = transform(name, tensor)
    if not isinstance(outputs, Iterable):
        raise InvalidArgumentError(f"the transform of {name!r} gave no (name, tensor) pairs")
    return map(as_pair, outputs)
