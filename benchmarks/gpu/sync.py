"""Measures a step of a BF16 model on a GPU, beside the host path and PyTorch's own diff.

    python benchmarks/gpu/sync.py [--gigabytes 14] [--steps 5] [--folder DIR]

The weights are random, and at each step about 1% of them, mostly the small ones, move to the next
value. Each side runs in a process of its own. Bytes over the bus are counted by the stand-in for the
driver. With no GPU everything runs on that, and no time is reported. The exit status is 1 if a
target is missed.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from backend import Backend
from figures import GB, MB, Figure, MemoryWatch, anonymous_memory, report

import pulse_rl

State = dict[str, torch.Tensor]
MATRIX = (4096, 4096)
MATRIX_BYTES = 2 * MATRIX[0] * MATRIX[1]


@dataclass(frozen=True)
class Run:
    matrices: int
    steps: int
    stream: Path

    @property
    def bytes(self) -> int:
        return self.matrices * MATRIX_BYTES


@dataclass
class Measured:
    """A value for each step after the first."""

    seconds: list[float] = field(default_factory=list)
    pause_seconds: list[float] = field(default_factory=list)
    bus_bytes: list[int] = field(default_factory=list)
    added_bytes: int = 0


def first_matrix(backend: Backend, number: int) -> torch.Tensor:
    generator = torch.Generator(backend.device).manual_seed(number)
    weights = torch.empty(MATRIX, dtype=torch.bfloat16, device=backend.device)
    return weights.normal_(0, 0.02, generator=generator)


def first_weights(backend: Backend, run: Run) -> State:
    return {f"w{number:04}": first_matrix(backend, number) for number in range(run.matrices)}


def move(weights: torch.Tensor, number: int, step: int) -> None:
    """A weight's chance to move is inverse to its size, as its spacing makes it in training."""
    generator = torch.Generator(weights.device).manual_seed(step << 16 | number)
    chance = torch.rand(weights.shape, generator=generator, device=weights.device)
    weights.view(torch.int16).bitwise_xor_((chance * weights.abs() < 3.4e-5).to(torch.int16))


def train(state: State, step: int) -> None:
    for number, weights in enumerate(state.values()):
        move(weights, number, step)


class HostMemory:
    """What a process adds, less what the stand-in has taken from the host to be the device's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._less = lambda: 0 if backend.real else backend.counters().allocated
        self._start = anonymous_memory() - self._less()
        self.peak = 0

    def watch(self, call: Callable[[], object]) -> float:
        """Returns the seconds that it took."""
        watch = MemoryWatch(less=self._less, start=self._start)
        seconds = self._backend.seconds(call)
        self.peak = max(self.peak, watch.stop())
        return seconds


def bus_bytes(backend: Backend) -> int:
    return 0 if backend.real else int(backend.counters().bus_bytes)


def trainer(backend: Backend, run: Run, mirror_on_gpu: bool) -> Measured:
    state, found = first_weights(backend, run), Measured()
    move(first_matrix(backend, 0), 0, 1)  # So that what PyTorch loads for it is not counted.
    memory = HostMemory(backend)
    with pulse_rl.Publisher(run.stream, mirror_on_gpu=mirror_on_gpu) as publisher:
        publisher.publish(state).wait()
        for step in range(1, run.steps + 1):
            train(state, step)
            before = bus_bytes(backend)
            found.seconds.append(memory.watch(partial(publisher.publish, state)))
            publisher.flush()
            found.bus_bytes.append(bus_bytes(backend) - before)
    found.added_bytes = memory.peak
    return found


def worker(backend: Backend, run: Run, base: str) -> Measured:
    state, found = first_weights(backend, run), Measured()
    memory = HostMemory(backend)
    with pulse_rl.Subscriber(run.stream, target=state if base == "target" else None) as subscriber:
        subscriber.stage(version=0).apply_to(state)
        staged: list[pulse_rl.Update] = []
        for version in range(1, run.steps + 1):
            before = bus_bytes(backend)
            stage = partial(lambda v: staged.append(subscriber.stage(version=v)), version)
            found.seconds.append(memory.watch(stage))
            with staged.pop() as update:
                found.pause_seconds.append(memory.watch(partial(update.apply_to, state)))
            found.bus_bytes.append(bus_bytes(backend) - before)
    found.added_bytes = memory.peak
    # PyTorch makes each tensor's last version again, so this check owes nothing to PULSE.
    for number, weights in enumerate(state.values()):
        expected = first_matrix(backend, number)
        for step in range(1, run.steps + 1):
            move(expected, number, step)
        if not torch.equal(weights, expected):
            raise RuntimeError("the worker's weights are wrong")
    return found


def baselines(backend: Backend, run: Run) -> tuple[float, float]:
    """PyTorch's diff of the two versions, and one copy of the model to pinned memory."""
    old, new = first_weights(backend, run), first_weights(backend, run)
    train(new, 1)
    host = [torch.empty(MATRIX, dtype=torch.bfloat16, pin_memory=backend.real) for _ in new]

    def diff() -> None:
        for before, after in zip(old.values(), new.values(), strict=True):
            indices = (before != after).view(-1).nonzero().squeeze(1)
            after.view(-1)[indices]

    def copy() -> None:
        for to, weights in zip(host, new.values(), strict=True):
            to.copy_(weights, non_blocking=True)

    diffs, copies = ([backend.seconds(call) for _ in range(3)] for call in (diff, copy))
    return min(diffs), min(copies)


def measure(backend: Backend, run: Run, timed: bool) -> dict[str, Measured]:
    """With `timed`, the cases that only have targets of time too."""
    found = {"device mirror": backend.start(trainer, run, True).result()}
    print(
        f"{pulse_rl.log(run.stream)[1].share_changed:.2%} of {run.bytes / GB:.2f} GB changed",
        flush=True,
    )
    found["target"] = backend.start(worker, run, "target").result()
    if timed:
        host_path, brief = replace(backend, kernels=False), replace(run, steps=min(run.steps, 2))
        found["mirror"] = backend.start(worker, run, "mirror").result()
        found["target, host path"] = host_path.start(worker, brief, "target").result()
        shutil.rmtree(run.stream)
        found["host mirror"] = backend.start(trainer, run, False).result()
        shutil.rmtree(run.stream)
        found["host path"] = host_path.start(trainer, brief, False).result()
    shutil.rmtree(run.stream)
    return found


def size_figures(
    counted: dict[str, Measured], run: Run, found: dict[str, Measured]
) -> Iterator[Figure]:
    for case in ("device mirror", "target"):
        share = 100 * max(counted[case].bus_bytes) / run.bytes
        yield Figure(
            f"bytes over the bus, {case}",
            share,
            "%",
            6,
            f"of {run.bytes / MB:.0f} MB, on the stand-in",
        )
    for case in ("device mirror", "target"):
        yield Figure(
            f"host memory that PULSE adds, {case}", found[case].added_bytes / MB, "MB", 1500
        )


def time_figures(found: dict[str, Measured], torch_diff: float, copy: float) -> Iterator[Figure]:
    def ms(seconds: list[float]) -> float:
        return 1e3 * statistics.median(seconds)

    held, host_path = ms(found["device mirror"].seconds), ms(found["host path"].seconds)
    yield Figure("trainer is held, device mirror", held, "ms", 50, f"host path: {host_path:.0f} ms")
    yield Figure(
        "  of PyTorch's nonzero and gather",
        held / 1e3 / torch_diff,
        "x",
        1,
        f"{1e3 * torch_diff:.0f} ms",
    )
    held = ms(found["host mirror"].seconds)
    yield Figure(
        "trainer is held, host mirror, of one pinned copy",
        held / 1e3 / copy,
        "x",
        1.25,
        f"{held:.0f} ms / {1e3 * copy:.0f} ms",
    )
    slow = found["target, host path"]
    yield Figure(
        "stage, target",
        ms(found["target"].seconds),
        "ms",
        300,
        f"host path: {ms(slow.seconds):.0f} ms",
    )
    yield Figure(
        "pause, target",
        ms(found["target"].pause_seconds),
        "ms",
        25,
        f"host path: {ms(slow.pause_seconds):.0f} ms",
    )
    yield Figure("stage, mirror", ms(found["mirror"].seconds), "ms", 300)
    yield Figure("pause, mirror", ms(found["mirror"].pause_seconds), "ms", 25)


def main() -> int:
    backend = Backend.best()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gigabytes", type=float, default=14 if backend.real else 0.03)
    parser.add_argument("--steps", type=int, default=5 if backend.real else 1)
    parser.add_argument("--folder", type=Path, help="for the stream; by default a temporary one")
    parser.add_argument(
        "--sizes-only", action="store_true", help="leave out the cases that are only timed"
    )
    args = parser.parse_args()
    print(f"On {backend.describe()}.", flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        run = Run(
            max(1, round(args.gigabytes * GB / MATRIX_BYTES)), args.steps, Path(folder) / "stream"
        )
        found = measure(backend, run, timed=not args.sizes_only)
        small = replace(run, matrices=1, steps=1) if backend.real else run
        counted = measure(Backend(real=False), small, timed=False) if backend.real else found
        figures = list(size_figures(counted, small, found))
        times = (
            []
            if args.sizes_only
            else list(time_figures(found, *backend.start(baselines, run).result()))
        )
    if backend.real:
        return report(figures + times)
    status = report(figures)
    for figure in times:
        print(f"{figure.label:<52}ran, but only a GPU can be timed")
    return status


if __name__ == "__main__":
    sys.exit(main())
