"""Measures the pause for 10 MB of CPU weights as 10,000 tensors, against the same as 10.

    python benchmarks/many_tensors.py

The exit status is 1 if a target is missed.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from figures import Figure, report, seconds

import pulse_rl

WEIGHTS = 5_120_000
STEPS = 7


def arrays(count: int) -> Any:
    return {
        f"{i}.weight": np.zeros((1, WEIGHTS // count), ml_dtypes.bfloat16) for i in range(count)
    }


def module(count: int) -> Any:
    layer = partial(torch.nn.Linear, WEIGHTS // count, 1, bias=False, dtype=torch.bfloat16)
    return torch.nn.ModuleList(layer() for _ in range(count))


def state_dict(count: int) -> Any:
    return module(count).state_dict()


def pause(worker: Any, count: int) -> float:
    bits = np.random.default_rng(0).integers(0, 1 << 14, WEIGHTS, np.uint16)
    parts = bits.view(ml_dtypes.bfloat16).reshape(count, 1, -1)
    trainer = {f"{i}.weight": part for i, part in enumerate(parts)}
    pauses = []
    with (
        tempfile.TemporaryDirectory() as stream,
        pulse_rl.Publisher(stream) as publisher,
        pulse_rl.Subscriber(stream) as subscriber,
    ):
        for step in range(STEPS + 1):
            bits[step::100] ^= 1
            sent = publisher.publish(trainer).wait()
            with subscriber.stage() as update:
                pauses.append(seconds(partial(update.apply_to, worker)))
    if pulse_rl.digest(worker) != sent.digest:
        sys.exit("the worker's weights are wrong")
    return statistics.median(pauses[1:])


def figures() -> Iterator[Figure]:
    kinds: dict[str, Callable[[int], Any]] = {
        "NumPy arrays": arrays,
        "a state dict": state_dict,
        "a module for each": module,
    }
    for name, make in kinds.items():
        few, many = (pause(make(count), count) for count in (10, 10_000))
        detail = f"{many * 1e3:.1f} ms / {few * 1e3:.2f} ms"
        yield Figure(f"pause, 10,000 tensors / 10, as {name}", many / few, "x", 20, detail)


if __name__ == "__main__":
    sys.exit(report(figures()))
