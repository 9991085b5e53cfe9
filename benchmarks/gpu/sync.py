"""Measures a step of a BF16 model on a GPU, beside the host path and PyTorch's own diff.

    python benchmarks/gpu/sync.py [--gigabytes 14] [--steps 5] [--folder DIR]

The weights are random, and at each step about 1% of them, mostly the small ones, move to the next
value. Each side runs in a process of its own. Bytes over the bus are counted by the stand-in for
the driver. With no GPU everything runs on that, and no time is reported. The exit status is 1 if a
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
    return (
        torch.empty(MATRIX, device=backend.device).normal_(0, 0.02, generator=generator).bfloat16()
    )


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
        self._start = anonymous_memory() - self._less()
        self.peak = 0

    def watch(self, call: Callable[[], object]) -> float:
        """Returns the seconds that it took."""
        watch = MemoryWatch(less=self._less, start=self._start)
        seconds = self._backend.seconds(call)
        self.peak = max(self.peak, watch.stop())
        return seconds

    def _less(self) -> int:
        return 0 if self._backend.real else int(self._backend.counters().allocated)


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


def ms(seconds: list[float]) -> float:
    return 1e3 * statistics.median(seconds)


def with_no_host_copy(backend: Backend, run: Run) -> dict[str, Measured]:
    """Leaves the stream behind."""
    found = {"device mirror": backend.start(trainer, run, True).result()}
    share = pulse_rl.log(run.stream)[1].share_changed
    print(f"On {backend.describe()}: {share:.2%} of {run.bytes / GB:.2f} GB changed.", flush=True)
    return found | {"target": backend.start(worker, run, "target").result()}


def bus_figures(found: dict[str, Measured], run: Run) -> Iterator[Figure]:
    for case, measured in found.items():
        share = 100 * max(measured.bus_bytes) / run.bytes
        yield Figure(f"bytes over the bus, {case}", share, "%", 6, "counted by the stand-in")


def memory_figures(found: dict[str, Measured]) -> Iterator[Figure]:
    for case, measured in found.items():
        yield Figure(f"host memory that PULSE adds, {case}", measured.added_bytes / MB, "MB", 1500)


def time_figures(backend: Backend, run: Run, found: dict[str, Measured]) -> Iterator[Figure]:
    """The slowest cases come last, so that a run which is cut short has shown the others."""
    held = ms(found["device mirror"].seconds)
    yield Figure("trainer is held, device mirror", held, "ms", 50)
    yield Figure("stage, target", ms(found["target"].seconds), "ms", 300)
    yield Figure("pause, target", ms(found["target"].pause_seconds), "ms", 25)
    diff, copy = (1e3 * seconds for seconds in backend.start(baselines, run).result())
    yield Figure(
        "trainer is held / PyTorch's nonzero and gather", held / diff, "x", 1, f"{diff:.0f} ms"
    )

    mirror = backend.start(worker, run, "mirror").result()
    yield Figure("stage, mirror", ms(mirror.seconds), "ms", 300)
    yield Figure("pause, mirror", ms(mirror.pause_seconds), "ms", 25)
    other = replace(run, stream=run.stream.with_name("other"))
    held = ms(backend.start(trainer, other, False).result().seconds)
    shutil.rmtree(other.stream)
    detail = f"{held:.0f} ms / {copy:.0f} ms"
    yield Figure("trainer is held, host mirror / one pinned copy", held / copy, "x", 1.25, detail)

    host_path, steps = replace(backend, kernels=False), min(run.steps, 2)
    slow = host_path.start(trainer, replace(other, steps=steps), False).result()
    yield Figure("host path: trainer is held", ms(slow.seconds), "ms")
    slow = host_path.start(worker, replace(run, steps=steps), "target").result()
    yield Figure("host path: stage, target", ms(slow.seconds), "ms")
    yield Figure("host path: pause, target", ms(slow.pause_seconds), "ms")


def figures(backend: Backend, run: Run, timed: bool) -> Iterator[Figure]:
    if backend.real:
        small = Run(1, 1, run.stream.with_name("small"))
        yield from bus_figures(with_no_host_copy(Backend(real=False), small), small)
    found = with_no_host_copy(backend, run)
    if not backend.real:
        yield from bus_figures(found, run)
    yield from memory_figures(found)
    for figure in time_figures(backend, run, found) if timed else ():
        if backend.real:
            yield figure
        else:
            print(f"{figure.label:<52}ran, but only a GPU can be timed", flush=True)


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
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        run = Run(
            max(1, round(args.gigabytes * GB / MATRIX_BYTES)), args.steps, Path(folder) / "stream"
        )
        return report(figures(backend, run, timed=not args.sizes_only))


if __name__ == "__main__":
    sys.exit(main())
