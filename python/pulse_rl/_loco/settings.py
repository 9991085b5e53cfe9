"""LoCo's options, and their checks."""

import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._options import Trust, key_files
from pulse_rl._records import PathLike, TensorInfo

LONGEST_WAIT = 7 * 24 * 3600

Mode: TypeAlias = Literal["unbiased", "tuned", "paper", "dense"]

# Gain, value bits and floor. docs/research/results/loco.md says how they were chosen.
_GATES: dict[str, tuple[float, int, float]] = {
    "unbiased": (float("inf"), 1, 10.0),
    "tuned": (32.0, 1, 6.0),
    "paper": (1.0, 24, 0.0),
    "dense": (float("inf"), 24, 0.0),
}


@dataclass(frozen=True)
class Settings:
    """What every replica must agree on, except that each site may choose its `sync_every`."""

    mode: str
    sync_every: int
    gain: float
    value_bits: int
    floor: float
    outer_lr: float
    outer_momentum: float


@dataclass(frozen=True)
class Meeting:
    """How a site meets the others. Sites need not agree on it."""

    store: str
    key: PathLike
    trust: list[PathLike]
    quorum: int
    deadline: float
    overlap: int


def usual_mode(has_store: bool) -> Mode:
    return "unbiased" if has_store else "tuned"


def choose_settings(
    mode: str,
    sync_every: int,
    gain: float | None,
    value_bits: int | None,
    floor: float | None,
    outer_lr: float,
    outer_momentum: float,
) -> Settings:
    """The ranges of the real numbers are checked by the extension."""
    if not isinstance(mode, str) or mode not in _GATES:
        raise InvalidArgumentError(f'mode is "unbiased", "tuned", "paper" or "dense", not {mode!r}')
    given = {"gain": gain, "value_bits": value_bits, "floor": floor}
    for name, value in given.items():
        if value is not None and mode != "tuned" and (mode != "unbiased" or name == "gain"):
            raise InvalidArgumentError(f'mode "{mode}" fixes {name}; use mode "tuned" to set it')
    usual_gain, usual_bits, usual_floor = _GATES[mode]
    return Settings(
        mode,
        whole_number("sync_every", sync_every, 1, 1 << 30),
        real_number("gain", usual_gain if gain is None else gain),
        whole_number("value_bits", usual_bits if value_bits is None else value_bits, 1, 24),
        real_number("floor", usual_floor if floor is None else floor),
        real_number("outer_lr", outer_lr),
        real_number("outer_momentum", outer_momentum),
    )


def new_replica(
    tensors: Sequence[TensorInfo],
    settings: Settings,
    rank: int,
    replicas: int,
    threads: int,
    gpu_state: _core.GpuMemory | None = None,
) -> _core.LocoReplica:
    return _core.LocoReplica(
        tensors,
        rank,
        replicas,
        dense=settings.mode == "dense",
        unbiased=settings.mode == "unbiased",
        gain=settings.gain,
        value_bits=settings.value_bits,
        floor=settings.floor,
        outer_lr=settings.outer_lr,
        outer_momentum=settings.outer_momentum,
        threads=threads,
        gpu_state=gpu_state,
    )


def choose_meeting(
    store: PathLike | None,
    key: PathLike | None,
    trust: Trust,
    quorum: int | None,
    deadline: float | None,
    overlap: int | None,
) -> Meeting | None:
    """None for replicas that share a process group."""
    given = {"key": key, "trust": trust, "quorum": quorum, "deadline": deadline, "overlap": overlap}
    if store is None:
        for name in (name for name, value in given.items() if value is not None):
            raise InvalidArgumentError(f"{name} is for sites that meet in a store; give store too")
        return None
    if key is None or not trust:
        raise InvalidArgumentError(
            "a store needs key, which is this site's file from `pulse keygen`, and trust, which "
            "is a folder of all the sites' .pub files"
        )
    return Meeting(
        os.fspath(store),
        key,
        key_files(trust),
        whole_number("quorum", 1 if quorum is None else quorum, 1, 1 << 20),
        seconds("deadline", 60.0 if deadline is None else deadline),
        whole_number("overlap", overlap or 0, 0, 1 << 30),
    )


def seconds(name: str, value: object) -> float:
    if not 0.001 <= (number := real_number(name, value)) <= LONGEST_WAIT:
        raise InvalidArgumentError(
            f"{name} must be from 0.001 to {LONGEST_WAIT} seconds, and is {value}"
        )
    return number


def whole_number(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InvalidArgumentError(
            f"{name} must be a whole number from {least} to {most}, and is {value!r}"
        )
    return int(value)


def real_number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise InvalidArgumentError(f"{name} must be a number, and is {value!r}")
    return float(value)
