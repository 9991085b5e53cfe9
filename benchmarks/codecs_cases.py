"""The pairs of checkpoints that `make bench` measures, and those that it derives from them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

import torch
from codecs_runs import Training
from safetensors.torch import save_file
from states import State, mapped

FP8 = torch.float8_e4m3fn
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kind(Enum):
    HEADLINE = auto()  # The step of the plot and of the whole command.
    STEP = auto()
    ALL_CHANGED = auto()
    ANCHORS = auto()


@dataclass(frozen=True)
class Case:
    """Derived files last only until the next case is drawn."""

    kind: Kind
    origin: str
    old: Path
    new: Path
    size_share: float = 1  # Of the size that small checkpoints are repeated up to.


def trained_cases(cache: Path, scratch: Path) -> Iterator[Case]:
    """About 0.1, 1, 3 and 10% changed."""
    master = Training("master", "8e-6", (1, 4, 24))
    steps = [(Training("bf16", "2e-6"), 1), (master, 1), (Training("bf16", "3e-5"), 1)]
    steps += [(master, 4), (master, 24)]
    real = {
        (run, distance): Case(
            Kind.HEADLINE if (run, distance) == (master, 1) else Kind.STEP,
            f"real {run.describe(distance)}",
            *run.pair(cache, distance),
        )
        for run, distance in steps
    }
    yield from real.values()
    yield from _dense_cases(real[master, 1].new, scratch)
    yield from _fp8_cases([real[master, 1], real[master, 24]], scratch)


def named_cases(old: Path, new: Path, scratch: Path) -> Iterator[Case]:
    given = Case(Kind.HEADLINE, f"the step from {old} to {new}", old, new)
    yield given
    yield from _dense_cases(new, scratch)
    if any(_is_cast(tensor) for tensor in mapped(old).values()):
        yield from _fp8_cases([given], scratch)


def write_repeated(checkpoint: Path, copies: int, file: Path) -> Path:
    """As codec_bench repeats it in memory."""
    tensors = {
        f"{copy:010}.{name}": tensor
        for copy in range(copies)
        for name, tensor in mapped(checkpoint).items()
    }
    return _write(tensors, file)


def _dense_cases(new: Path, scratch: Path, anchor_share: float = 1) -> Iterator[Case]:
    """With every weight changed, each method is slow and none waits for memory: less will do."""
    whole = mapped(new)
    quarters = {
        name: tensor[: math.ceil(len(tensor) / 4)] if tensor.dim() else tensor
        for name, tensor in whole.items()
    }
    part = _write(quarters, scratch / "quarters.safetensors")
    old = scratch / "changed.safetensors"
    for change, effect in (
        (_nudged, "with its low 3 bits scrambled"),
        (_reversed, "read backwards"),
    ):
        _write(_with_bits(quarters, change), old)
        origin = f"synthetic: a quarter of each real tensor, from a copy {effect}"
        yield Case(Kind.ALL_CHANGED, origin, old, part, size_share=1 / 16)
    # Anchors ignore the old weights, which are only what a round trip must overwrite.
    _write(_with_bits(whole, _reversed), old)
    origin = "the new weights alone, into fresh memory both ways"
    yield Case(Kind.ANCHORS, origin, old, new, anchor_share)


def _with_bits(state: State, change: Callable[[torch.Tensor], torch.Tensor]) -> State:
    return {
        name: change(tensor.reshape(-1).view(_INTEGERS[tensor.itemsize]))
        .view(tensor.dtype)
        .reshape(tensor.shape)
        for name, tensor in state.items()
    }


def _nudged(bits: torch.Tensor) -> torch.Tensor:
    generator = torch.Generator().manual_seed(bits.numel())
    return bits ^ torch.randint(1, 8, bits.shape, dtype=bits.dtype, generator=generator)


def _reversed(bits: torch.Tensor) -> torch.Tensor:
    backwards = bits.flip(0)
    return backwards ^ (backwards == bits).to(bits.dtype)


def _fp8_cases(steps: list[Case], scratch: Path) -> Iterator[Case]:
    """The steps must start from one checkpoint, whose scales they all keep."""
    first = mapped(steps[0].old)
    scales = {name: _fp8_scale(tensor) for name, tensor in first.items() if _is_cast(tensor)}
    old = _write(_as_fp8(first, scales), scratch / "fp8-old.safetensors")
    new = scratch / "fp8-new.safetensors"
    for step in steps:
        _write(_as_fp8(mapped(step.new), scales), new)
        yield Case(Kind.STEP, f"cast at a fixed scale a tensor from {step.origin}", old, new)
    yield from _dense_cases(new, scratch, anchor_share=1 / 4)


def _is_cast(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 0


def _fp8_scale(tensor: torch.Tensor) -> float:
    return torch.finfo(FP8).max / (float(tensor.abs().max()) or 1)


def _as_fp8(state: State, scales: dict[str, float]) -> State:
    most = torch.finfo(FP8).max
    return state | {
        name: (state[name].float() * scale).clamp_(-most, most).to(FP8)
        for name, scale in scales.items()
    }


def _write(state: State, file: Path) -> Path:
    save_file(state, file)
    return file
