"""Matches a live model's tensors to those of a version."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pulse_rl._arrays import is_distributed_tensor, wrap
from pulse_rl._arrays.array import Array
from pulse_rl._errors import InvalidArgumentError, UnsupportedError
from pulse_rl._model.weight import Derived, Weight
from pulse_rl._records import TensorInfo


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor of the target, and the version's tensor that goes there."""

    array: Array
    identity: Hashable  # The array's.
    index: int
    is_copy: bool  # An alias that the target does not tie.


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


def lacking(
    names: Iterable[str], layout: Sequence[TensorInfo], aliases: Mapping[str, str]
) -> list[str]:
    """The stored names that have no place among `names`."""
    held = {aliases.get(name, name) for name in names}
    return [info.name for info in layout if info.name not in held]


def match(
    weights: Mapping[str, Weight], layout: Sequence[TensorInfo], aliases: Mapping[str, str]
) -> list[Slot]:
    """Raises unless each tensor of the version has its place, and each of the target a value."""
    problems = [f"it lacks {name!r}" for name in lacking(weights, layout, aliases)]
    positions = {info.name: index for index, info in enumerate(layout)}
    arrays = {name: target_array(weight) for name, weight in weights.items()}
    slots: dict[tuple[int, Hashable], Slot] = {}
    placed = set()
    for name in sorted(arrays, key=aliases.__contains__):
        array, index = arrays[name], positions.get(aliases.get(name, name))
        if index is None:
            continue
        wanted, found = layout[index], array.info
        if wanted[1:] != found[1:]:
            problems.append(
                f"{name!r} is {found.dtype} {list(found.shape)} and must be "
                f"{wanted.dtype} {list(wanted.shape)}"
            )
        slot = Slot(array, array.identity(), index, index in placed)
        slots.setdefault((index, slot.identity), slot)
        placed.add(index)
    written = {identity for _, identity in slots}
    problems += [
        f"the version lacks {name!r}"
        for name, array in arrays.items()
        if aliases.get(name, name) not in positions and array.identity() not in written
    ]
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise InvalidArgumentError(
            f"the target does not fit the version: {'; '.join(problems[:4])}{more}"
        )
    return list(slots.values())
