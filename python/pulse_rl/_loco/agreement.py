"""What the ranks compare, and the errors that name the first difference."""

from collections.abc import Iterator, Mapping
from typing import Any

from pulse_rl._errors import CorruptError, InvalidArgumentError, WrongBaseError


def same_setup(notes: dict[int, Any]) -> None:
    (first, ours), *others = notes.items()
    for rank, theirs in others:
        for part in ("settings", "model"):
            for name, one, other in differences(ours[part], theirs[part]):
                raise InvalidArgumentError(
                    f"ranks {first} and {rank} differ in their {part}: {name} is {one} on one and "
                    f"{other} on the other"
                )
        if list(ours["model"]) != list(theirs["model"]):
            raise InvalidArgumentError(
                f"ranks {first} and {rank} list their model's parameters in different orders"
            )


def same_start(notes: dict[int, Any]) -> None:
    (first, ours), *others = notes.items()
    for rank, theirs in others:
        if ours["rounds"] != theirs["rounds"]:
            raise WrongBaseError(
                f"rank {first} is at round {ours['rounds']}, and rank {rank} at round "
                f"{theirs['rounds']}; every rank must load its own state from the same checkpoint"
            )
    for ranks, ours, theirs in _peer_pairs(notes):
        for name, _, _ in differences(ours["weights"], theirs["weights"]):
            raise WrongBaseError(
                f"{ranks} start from different values of {name!r}; load the same checkpoint on "
                "every rank, or make the model from the same seed"
            )
        if ours["momentum"] != theirs["momentum"]:
            raise WrongBaseError(f"{ranks} hold different outer momenta, from different runs")


def refuse_identical_moves(notes: dict[int, Any]) -> None:
    """A note's weights are None if that rank has not moved, or has already been compared."""
    pairs = [pair for _, *pair in _peer_pairs(notes) if pair[0] is not pair[1]]
    if pairs and all(ours["weights"] and ours["weights"] == its["weights"] for ours, its in pairs):
        raise InvalidArgumentError(
            "LoCo's replicas took identical steps: either they see the same data, or DDP sends "
            "every gradient between them, as it does under transformers' and TRL's trainers. For "
            "those, make each job a site with pulse_rl.integrations.loco.LoCoCallback"
        )


def refuse_divergence_of_all(notes: dict[int, Any]) -> None:
    for note in notes.values():
        if all(other["divergence"] for other in notes.values() if other["shard"] == note["shard"]):
            raise InvalidArgumentError(
                f"{note['divergence']}, and no replica is healthy: training has diverged"
            )


def same_end(notes: dict[int, Any]) -> None:
    for ranks, ours, theirs in _peer_pairs(notes):
        if ours["digest"] != theirs["digest"]:
            raise CorruptError(
                f"{ranks} ended the round with different weights (digests {ours['digest'][:12]} "
                f"and {theirs['digest'][:12]}); suspect their memory, and restart from the last "
                "checkpoint"
            )


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in {**one, **other}:
        if one.get(name) != other.get(name):
            yield name, one.get(name, "absent"), other.get(name, "absent")


def _peer_pairs(notes: dict[int, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each rank's note beside that of the first rank with the same shard."""
    firsts: dict[str, int] = {}
    for rank, note in notes.items():
        first = firsts.setdefault(str(note["shard"]), rank)
        yield f"ranks {first} and {rank}", notes[first], note
