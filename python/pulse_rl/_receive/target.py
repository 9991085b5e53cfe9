"""A live model as C++ reads and writes it, remembered from one update to the next."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from pulse_rl import _core
from pulse_rl._arrays import is_distributed_tensor, wrap
from pulse_rl._arrays.array import Array
from pulse_rl._arrays.bound import BoundArrays
from pulse_rl._arrays.devices import Gpus, wait_for
from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._model.source import has_fixed_names, target_layouts
from pulse_rl._model.weight import Derived, Weight
from pulse_rl._receive.snapshot import Snapshot
from pulse_rl._records import TensorInfo, Weights


def target_array(weight: Weight) -> Array:
    if isinstance(weight.value, Derived):
        raise UnsupportedError(
            f"{weight.name!r} is converted when this model is saved, so it cannot be written in "
            "place; publish model.state_dict(), or load update.tensors()"
        )
    if is_distributed_tensor(weight.value):
        raise UnsupportedError(
            f"{weight.name!r} is a DTensor; load its shard from update.tensors()"
        )
    array = wrap(weight.name, weight.value)
    if not array.writable():
        raise InvalidArgumentError(f"{weight.name!r} is read-only, or repeats its elements")
    return array


def weights_for(
    target: Weights, layout: Sequence[TensorInfo], aliases: Mapping[str, str]
) -> dict[str, Weight]:
    """In the first of the target's layouts that has the version's names."""
    tried = []
    for make in target_layouts(target):
        tried.append(make())
        held = {aliases.get(name, name) for name in tried[-1]}
        if all(info.name in held for info in layout):
            return tried[-1]
    return tried[0]


class _Binding:
    """What is remembered of a model. It keeps none of it alive, so the engine can free it."""

    def __init__(self, target: Weights, bound: BoundArrays) -> None:
        self.native = bound.native
        self.devices = {device for array in bound.arrays for device in array.devices()}
        self._reusable = not bound.needs_arrays and has_fixed_names(target)
        self._snapshot = Snapshot.take(target, bound.arrays)
        self._on_host = [(weakref.ref(a.storage()), _extent(a.storage())) for a in bound.on_host]
        self._everywhere = [weakref.ref(array.storage()) for array in bound.arrays]

    def compare(self, target: Weights) -> tuple[bool, bool]:
        """Whether `native` serves for `target`, and whether that may have been touched since."""
        if self._snapshot is None:
            return False, True
        same, written = self._snapshot.compare(target)
        return same and self._reusable, written or not same

    def hold_host_memory(self) -> list[object] | None:
        """None if some of it has been freed or moved."""
        held = [reference() for reference, _ in self._on_host]
        found = (None if storage is None else _extent(storage) for storage in held)
        return (
            held
            if all(e == known for e, (_, known) in zip(found, self._on_host, strict=True))
            else None
        )

    def hold_all_memory(self) -> list[object]:
        return [reference() for reference in self._everywhere]


def _extent(storage: object) -> object:
    """PyTorch can resize a storage in place."""
    return (storage.data_ptr(), len(storage)) if hasattr(storage, "data_ptr") else ()  # type: ignore[arg-type]


class Target:
    """A subscriber's model: the one that is its base, or else the one that it last wrote."""

    def __init__(self, base: "Weights | None") -> None:
        self._base = list(base) if isinstance(base, Iterator) else base
        self._gpus = Gpus()
        self._binding: _Binding | None = None
        self._layout = 0  # Which of the base's layouts the stream was last found to be in.
        self._held: object = None  # The memory that the staged update reads.
        if self._base is not None:
            target_layouts(self._base)[0]()  # Refuses what is not weights.

    def stage(
        self, stage_on: Callable[[_core.Model | None], _core.Update | None], cancel: _core.Cancel
    ) -> _core.Update | None:
        """Stages, and prepares to write the update."""
        self._gpus.try_again()
        update = stage_on(None) if self._base is None else self._stage_on_base(self._base, stage_on)
        if update is not None and self._binding is not None:
            if self._base is None:
                self._held = self._binding.hold_host_memory()
            if self._held is not None:
                update.prepare(self._binding.native, cancel)
        return update

    def write(
        self,
        update: _core.Update,
        layout: Sequence[TensorInfo],
        aliases: Mapping[str, str],
        target: Weights,
    ) -> None:
        with _without_collections():
            same, touched = self._binding.compare(target) if self._binding else (False, False)
            if self._binding is not None and same:
                wait_for(self._binding.devices)
                # The version may be under the names of another of the target's layouts.
                with suppress(InvalidArgumentError):
                    return update.write(self._binding.native, touched)
            bound = self._bind(weights_for(target, layout, aliases).values())
            binding = _Binding(target, bound)
            wait_for(binding.devices)
            update.write(bound.native, touched)
            self._binding = binding
            return None

    def end_update(self) -> None:
        self._held = None

    def forget(self) -> None:
        self._binding = self._held = None

    def close(self) -> None:
        self.forget()
        self._gpus.release()

    def _bind(self, weights: Iterable[Weight]) -> BoundArrays:
        return BoundArrays(map(target_array, weights), self._gpus)

    def _stage_on_base(
        self, base: Weights, stage_on: Callable[[_core.Model], _core.Update | None]
    ) -> _core.Update | None:
        if self._binding is not None and self._binding.compare(base)[0]:
            self._held = self._binding.hold_all_memory()
            wait_for(self._binding.devices)
            with suppress(InvalidArgumentError):
                return stage_on(self._binding.native)
        layouts = target_layouts(base)
        refusals = []
        for choice in sorted(range(len(layouts)), key=lambda choice: choice != self._layout):
            try:
                self._held = bound = self._bind(layouts[choice]().values())
                self._binding = _Binding(base, bound)
                wait_for(self._binding.devices)
                update = stage_on(bound.native)
            except (InvalidArgumentError, UnsupportedError) as refusal:
                refusals.append(refusal)
                continue
            self._layout = choice
            return update
        raise refusals[0]


@contextmanager
def _without_collections() -> Iterator[None]:
    """Python's collector would walk the whole heap again and again, while the engine is paused."""
    # Only a call that will turn it on again may turn it off: another thread may be in here too.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
