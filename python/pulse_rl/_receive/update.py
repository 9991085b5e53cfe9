"""A staged version, and the ways to hand it to an engine."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias, TypeVar, cast

import numpy as np

from pulse_rl import _core
from pulse_rl._arrays import choose_framework, from_bytes, library_shape
from pulse_rl._arrays.dtypes import byte_size
from pulse_rl._errors import InvalidArgumentError, NotFoundError, WrongBaseError
from pulse_rl._handle import NativeHandle
from pulse_rl._model.configs import is_config_file
from pulse_rl._receive.target import Target, VersionContents
from pulse_rl._records import (
    Arrival,
    Framework,
    SparseChange,
    Tensor,
    TensorInfo,
    Weights,
    WholeTensor,
)

_Item = TypeVar("_Item")
Change: TypeAlias = Literal["none", "sparse", "whole"]

_BYTES_A_CHANGE = 64 << 20  # The most of a tensor that one SparseChange covers.


class Update:
    """A version that is downloaded and verified, ready to be written.

    Write it with `apply_to`, or pass `tensors()` or `changes()` to the engine's own loader. Leaving
    the `with` block commits an iteration that ran to its end. If the loader raised or stopped
    early, the subscriber is invalidated, and the next update is whole.

    Attributes:
        info: The version's manifest, and what it took to get here.
        layout: Every stored tensor of the version, sorted by name.
        aliases: Tied names that are not stored, each to the stored name that holds its bytes.
    """

    def __init__(
        self, native: _core.Update, handle: NativeHandle[_core.Subscriber], target: Target
    ) -> None:
        self.info = Arrival(**native.arrival())
        self.version = self.info.version
        self.step = self.info.step
        self.digest = self.info.digest
        self.metadata = self.info.metadata
        self.layout = [
            TensorInfo(name, dtype, tuple(shape)) for name, dtype, shape in native.layout()
        ]
        self.aliases = native.aliases()
        # Picked out now, as reading the files would lengthen the pause.
        configs = {n: data for n, data in native.side_files().items() if is_config_file(n)}
        self._contents = VersionContents(self.layout, self.aliases, configs)
        self._native: _core.Update | None = native
        self._handle = handle
        self._target = target
        self._committed = False
        self._iterations_begun = 0
        self._iterations_ended = 0

    def apply_to(self, target: Weights) -> None:
        """Writes the version into a module or a state dict in place, and commits.

        Nobody may use the target meanwhile. A LoRA adapter takes the version's scale too. A target
        whose names, shapes, dtypes or other settings differ is refused before any write. Every byte
        is checked against the version. A tensor that something else changed is written in full, or,
        by a subscriber with no mirror, refused with WrongBaseError: then stage again.

        If the subscriber has a group, every rank calls this with its part of one sharded module.
        """
        with self._handle.use() as (_, cancel), self._use() as (subscriber, native):
            engine = subscriber.engine()
            before = engine.version()
            try:
                self._target.write(subscriber, native, self._contents, target, cancel)
            except BaseException as error:
                # A scale or a quantisation state can fail to follow tensors that were committed.
                if isinstance(error, WrongBaseError) or engine.version() not in (before, None):
                    subscriber.invalidate()
                raise
            self._committed = True

    def tensors(
        self, *, changed_only: bool = True, framework: Framework | None = None
    ) -> Iterator[WholeTensor]:
        """Each tensor that differs from the last commit, whole, as (name, tensor).

        Tensors are made on the CPU one at a time, and are the caller's to keep. They are PyTorch's
        if it has been imported, else NumPy's.
        """
        with self._use() as (_, native):
            wanted = [
                index
                for index in range(len(self.layout))
                if not changed_only or native.change(index) != "none"
            ]
            if not all(map(native.readable, wanted)):
                raise InvalidArgumentError(
                    "a subscriber with no mirror and no target cannot rebuild whole tensors; "
                    "use changes() or apply_to()"
                )
        kind = choose_framework(framework)
        return self._iterate(wanted, lambda index: [self._whole(index, kind)])

    def changes(
        self, *, framework: Framework | None = None
    ) -> Iterator[SparseChange | WholeTensor]:
        """What differs from the last commit: sparsely where it can, and whole otherwise.

        A large tensor comes as several SparseChanges in a row.
        """
        is_whole, kind = self._changed(), choose_framework(framework)
        return self._iterate(
            is_whole, lambda i: [self._whole(i, kind)] if is_whole[i] else self._sparse(i, kind)
        )

    def tensor(self, name: str, *, framework: Framework | None = None) -> Tensor:
        """One tensor of the version, whole, by a stored name or an alias."""
        return self._whole(self._index_of(name), choose_framework(framework)).tensor

    def change(self, name: str) -> Change:
        """How a tensor differs from the last commit, and so how `changes()` would give it."""
        with self._use() as (_, native):
            return cast(Change, native.change(self._index_of(name)))

    def side_files(self) -> dict[str, bytes]:
        """The version's side files, such as config.json."""
        with self._use() as (_, native):
            return native.side_files()

    def commit(self) -> None:
        """Says that the engine now holds this version."""
        if not self._committed:
            with self._use() as (_, native):
                native.commit()
                self._target.forget()
                self._committed = True

    def discard(self) -> None:
        """Ends the update. If the engine may hold a part of it, the subscriber is invalidated."""
        if (native := self._native) is not None and self._handle.usable:
            with self._handle.use() as (subscriber, _):
                if self._iterations_begun and not self._committed:
                    subscriber.invalidate()
                native.discard()
                self._target.end_update()
        self._native = None

    def __iter__(self) -> Iterator[WholeTensor]:
        return self.tensors()

    def __enter__(self) -> "Update":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            loaded = 0 < self._iterations_begun == self._iterations_ended
            if error is None and loaded and self._native is not None:
                self.commit()
        finally:
            self.discard()

    def __repr__(self) -> str:
        return f"Update(version={self.version}, step={self.step})"

    @contextmanager
    def _use(self) -> Iterator[tuple[_core.Subscriber, _core.Update]]:
        with self._handle.use() as (subscriber, _):
            if self._native is None:
                raise InvalidArgumentError(f"the update to version {self.version} has ended")
            yield subscriber, self._native

    def _index_of(self, name: str) -> int:
        stored = self.aliases.get(name, name)
        index = bisect_left(self.layout, stored.encode(), key=lambda info: info.name.encode())
        if index == len(self.layout) or self.layout[index].name != stored:
            raise NotFoundError(f"version {self.version} has no tensor {name!r}")
        return index

    def _iterate(
        self, indices: Iterable[int], items_of: Callable[[int], Iterable[_Item]]
    ) -> Iterator[_Item]:
        self._iterations_begun += 1
        for index in indices:
            yield from items_of(index)
        self._iterations_ended += 1

    def _whole(self, index: int, framework: Framework) -> WholeTensor:
        info = self.layout[index]
        data = np.empty(byte_size(info), np.uint8)
        with self._use() as (_, native):
            tied = (alias for alias, stored in self.aliases.items() if stored == info.name)
            self._target.check_base_is_in_place([info.name, *tied])
            native.read(index, 0, data)
        tensor = from_bytes(data, info.dtype, framework)
        return WholeTensor(info.name, tensor.reshape(library_shape(info)))

    def _changed(self) -> dict[int, bool]:
        """The index of each tensor that differs from the last commit, and whether it is whole."""
        with self._use() as (_, native):
            kinds = enumerate(map(native.change, range(len(self.layout))))
            return {index: kind == "whole" for index, kind in kinds if kind != "none"}

    def _sparse(self, index: int, framework: Framework) -> Iterator[SparseChange]:
        info = self.layout[index]
        size = byte_size(info)
        for begin in range(0, size, _BYTES_A_CHANGE):
            with self._use() as (_, native):
                indices, values = native.changes(index, begin, min(size, begin + _BYTES_A_CHANGE))
            if len(indices):
                yield SparseChange(
                    name=info.name,
                    shape=library_shape(info),
                    indices=from_bytes(indices.view(np.uint8), "I64", framework),
                    values=from_bytes(values, info.dtype, framework),
                )
