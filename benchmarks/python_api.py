"""Measures what the Python API costs a trainer and a worker, on CPU tensors.

    python benchmarks/python_api.py OLD NEW [--threads N] [--rounds N]

OLD and NEW are checkpoint folders one step apart. The trainer alternates between them. Each side
runs in a process of its own, one after the other, and each time is beside its baseline in that
process. The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from figures import MB, Figure, MemoryWatch, anonymous_memory, report, seconds
from states import load, mapped, size_of

import pulse_rl
from pulse_rl import _core
from pulse_rl._arrays import wrap
from pulse_rl._arrays.bound import BoundArrays
from pulse_rl._arrays.devices import Gpus

T = TypeVar("T")


def added_memory(label: str, watch: MemoryWatch, model_bytes: int) -> Figure:
    return Figure(label, watch.stop() / MB, "MB", 1.1 * model_bytes / MB + 256)


def ratio(label: str, times: list[float], baseline: list[float], limit: float | None) -> Figure:
    ours, theirs = statistics.median(times), statistics.median(baseline)
    return Figure(label, ours / theirs, "x", limit, f"{ours * 1e3:.0f} ms / {theirs * 1e3:.0f} ms")


def trainer(args: argparse.Namespace, stream: Path) -> list[Figure]:
    states = [load(args.old), load(args.new)]
    views = [BoundArrays(map(wrap, state, state.values()), Gpus()).native for state in states]
    holds, diffs = [], []
    watch = MemoryWatch()
    with pulse_rl.Publisher(stream, dtype=None, threads=args.threads) as publisher:
        first = seconds(partial(publisher.publish, states[0]))
        publisher.flush()
        for turn in range(1, args.rounds + 1):
            holds.append(seconds(partial(publisher.publish, states[turn % 2])))
            publisher.flush()
            # The library's own diff, with none of the package's Python around it.
            pair = views[1 - turn % 2], views[turn % 2]
            diffs.append(seconds(partial(_core.diff, *pair, "context", False, args.threads)))
        # An anchor is compressed behind the trainer, and holds a step that comes before that ends.
        anchor = seconds(partial(publisher.publish, states[1 - args.rounds % 2], anchor=True))
        after_anchor = seconds(partial(publisher.publish, states[args.rounds % 2]))
    step = pulse_rl.log(stream)[1]
    print(f"{step.dense_bytes / MB:.0f} MB, {step.share_changed:.2%} changed", flush=True)
    return [
        ratio("publish holds the trainer / C++ diff", holds, diffs, 1.5),
        ratio("  on an anchor step", [anchor], diffs, None),
        ratio("  on a step that follows it at once", [after_anchor], diffs, None),
        ratio("  for the first version", [first], diffs, None),
        added_memory("memory that the publisher adds", watch, size_of(states[0])),
    ]


def trainer_with_masters(args: argparse.Namespace, stream: Path) -> list[Figure]:
    states = [mapped(args.old), mapped(args.new)]
    masters = {name: torch.empty(tensor.shape) for name, tensor in states[0].items()}
    holds, casts = [], []
    with pulse_rl.Publisher(stream, dtype="bfloat16", threads=args.threads) as publisher:
        for turn in range(args.rounds + 1):
            for name, master in masters.items():
                master.copy_(states[turn % 2][name])
            holds.append(seconds(partial(publisher.publish, masters)))
            publisher.flush()
            casts.append(sum(seconds(master.bfloat16) for master in masters.values()))
    return [ratio("publish of F32 masters / PyTorch's cast alone", holds[1:], casts, None)]


def worker(args: argparse.Namespace, stream: Path, base: str) -> list[Figure]:
    model, spare = load(args.old), load(args.new)

    def dense_copy() -> None:
        for name, tensor in spare.items():
            tensor.copy_(model[name])

    pauses, copies = [], []
    watch = MemoryWatch()
    target = model if base == "target" else None
    with pulse_rl.Subscriber(stream, target=target, threads=args.threads) as subscriber:
        for version in range(args.rounds + 1):
            with subscriber.stage(version=version) as update:
                pauses.append(seconds(partial(update.apply_to, model)))
            copies.append(seconds(dense_copy))
        if pulse_rl.digest(model) != update.digest:
            sys.exit("the worker's weights are wrong")
    return [
        ratio(f"commit pause / dense copy, from the {base}", pauses[1:], copies, 0.5),
        added_memory(f"memory that the subscriber adds, from the {base}", watch, size_of(model)),
    ]


def endurance(args: argparse.Namespace, stream: Path) -> list[Figure]:
    model = {f"layer{i}": torch.randn(512, 512).bfloat16() for i in range(8)}
    served = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
    subscriber = pulse_rl.Subscriber(stream, poll=0.001, threads=args.threads)
    used = []
    with pulse_rl.Publisher(stream, threads=args.threads) as publisher:
        for _ in range(1000):
            for tensor in model.values():
                tensor.view(-1).view(torch.int16)[torch.randint(512 * 512, (2600,))] ^= 1
            publisher.publish(model)
            with subscriber.stage() as update:
                update.apply_to(served)
            used.append(anonymous_memory())
    early, late = statistics.median(used[300:400]), statistics.median(used[900:])
    label = "memory growth of both, rounds 350 to 950"
    return [Figure(label, (late - early) / MB, "MB", size_of(model) / MB, "a 4 MB model")]


def alone(function: Callable[..., T], args: argparse.Namespace, *arguments: Any) -> T:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (args.threads,)) as pool:
        return pool.submit(function, args, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--threads", type=int, default=1, help="for PULSE and its baselines alike")
    parser.add_argument("--rounds", type=int, default=9, help="steps of which medians are taken")
    args = parser.parse_args()
    print(f"{pulse_rl.simd_target()}, threads: {args.threads}")
    with tempfile.TemporaryDirectory() as folder:
        stream = Path(folder) / "stream"
        figures = alone(trainer, args, stream)
        figures += alone(trainer_with_masters, args, Path(folder) / "masters")
        figures += alone(worker, args, stream, "mirror")
        figures += alone(worker, args, stream, "target")
        figures += alone(endurance, args, Path(folder) / "small")
    return report(figures)


if __name__ == "__main__":
    sys.exit(main())
