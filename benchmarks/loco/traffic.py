"""Measures what sites cost each other: bytes on the wire to an S3 server, and time spent waiting.

The weights take random steps. The bytes are all that cross a relay in front of MinIO, with HTTP's
headers, listings and polls. Waits are by the clock, in a folder, with a sleep for the steps.
"""

import argparse
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

import pulse_rl
from benchmarks.common.folders import scratch_folder
from benchmarks.common.report import Figure, new_parser, positive, report
from benchmarks.sync.bucket import slow_bucket

from .sites import make_keys, on_threads

ROUND_SECONDS = 0.5
DEADLINE = 2.0
LOOKING = 1.0  # A waiting site looks at the store at least this often, in seconds.


class RandomSite:
    def __init__(self, weights: int, key: Path, **options: Any) -> None:
        start = 0.02 * torch.randn(weights, generator=torch.Generator().manual_seed(0))
        self._model = torch.nn.ParameterList([start])
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-5)
        options |= {"key": key, "trust": key.parent, "threads": 1}
        self.loco = pulse_rl.LoCo(self._model, self._optimizer, sync_every=1, **options)

    def round(self) -> float:
        """Returns its seconds."""
        self._model[0].grad = torch.randn_like(self._model[0])
        began = time.perf_counter()
        self._optimizer.step()
        return time.perf_counter() - began


def wire_bytes(count: int, weights: int) -> Iterator[Figure]:
    """Each site closes one round."""
    counts: list[tuple[int, int]] = []

    def train(number: int, barrier: threading.Barrier) -> None:
        site = RandomSite(weights, keys[number], store=bucket.stream, quorum=count)
        with site.loco:  # Leaving waits for the first anchor.
            pass
        with site.loco:
            for rounds in (1, count):
                for _ in range(rounds):
                    site.round()
                if barrier.wait() == 0:
                    counts.append((bucket.up.bytes, bucket.down.bytes))
                barrier.wait()

    with slow_bucket(10_000, 40 * weights) as bucket:
        keys = make_keys(bucket.scratch, count)
        on_threads(count, train)
    for way, before, after, least in zip(("up", "down"), *counts, (40, 30), strict=True):
        times = 4 * weights * count * count / (after - before)
        yield Figure(f"{count} sites: fewer bytes {way}", times, "x", at_least=least)


def waits_beside(slowdown: float | None, rounds: int) -> list[float]:
    """A healthy site's, in each round after the first. The third site is slow, or else dies."""
    is_over = threading.Event()

    def train(number: int, barrier: threading.Barrier) -> list[float]:
        site = RandomSite(1000, keys[number], store=folder / "store", deadline=DEADLINE)
        waits = []
        with suppress(InterruptedError), site.loco:
            barrier.wait()
            site.round()
            while number == 2 and slowdown and not is_over.wait(slowdown * ROUND_SECONDS):
                site.round()
            for _ in range(0 if number == 2 else rounds):
                time.sleep(ROUND_SECONDS)
                waits.append(site.round())
            if number == 0:
                is_over.set()
            raise InterruptedError  # A flush would tell the others that it has left.
        return waits

    with scratch_folder() as folder:
        keys = make_keys(folder, 3)
        found: list[float] = on_threads(3, train)[0]
    return found


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    for count in args.sites:
        yield from wire_bytes(count, int(args.weights))
    most = 1 + LOOKING / DEADLINE
    first, *later = (wait / DEADLINE for wait in waits_beside(None, 6))
    yield Figure("a dead site: the first wait", first, "deadlines", at_most=most)
    yield Figure("a dead site: the longest later wait", max(later), "deadlines", at_most=0.1)
    waits = [wait / DEADLINE for wait in waits_beside(10, 30)]
    yield Figure("a slow site: the longest wait", max(waits), "deadlines", at_most=most)
    yield Figure("a slow site: the mean wait", sum(waits) / len(waits), "deadlines", at_most=1)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--sites", nargs="+", type=positive, default=[4, 8])
    parser.add_argument("--weights", type=float, default=8e6)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("pulse_rl").setLevel(logging.ERROR)
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
