"""Measures `pulse analyze` beside `pulse diff`, with the checkpoints in the page cache.

    python benchmarks/analyze.py OLD NEW [--program PATH] [--rounds N]

OLD and NEW are checkpoints one step apart, of about 1 GB. The exit status is 1 if `analyze` takes
over 3 times as long as `diff`, or 1 GB of anonymous memory.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from figures import MB, Figure, anonymous_memory, report


@dataclass
class Cost:
    wall: float
    cpu: float
    memory: int


def cost_of(*command: object) -> Cost:
    started, peak = time.perf_counter(), 0
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL) as process:
        while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
            peak = max(peak, anonymous_memory(process.pid))
            time.sleep(0.002)
    _, status, usage = ended
    if status != 0:
        sys.exit(f"{command[1]} failed")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak)


def figures(pulse: Path, old: Path, new: Path, patch: Path, rounds: int) -> Iterator[Figure]:
    commands = {
        "diff": ["diff", old, new, "-o", patch],
        "analyze": ["analyze", old, new],
        "analyze --exact": ["analyze", old, new, "--exact"],
    }
    cost_of(pulse, *commands["diff"])  # Fills the page cache.
    taken = [
        {name: cost_of(pulse, *line) for name, line in commands.items()} for _ in range(rounds)
    ]

    def against_diff(name: str, clock: str, limit: float | None = None) -> Figure:
        ours, base = (
            statistics.median(getattr(costs[key], clock) for costs in taken)
            for key in (name, "diff")
        )
        detail = f"{ours:.2f} s against {base:.2f} s"
        return Figure(f"{name} over diff, {clock} time", ours / base, "x", limit, detail)

    yield against_diff("analyze", "wall", 3)
    yield against_diff("analyze", "cpu")
    yield against_diff("analyze --exact", "wall")
    yield against_diff("analyze --exact", "cpu")
    peak = max(costs["analyze"].memory for costs in taken)
    yield Figure("analyze, peak anonymous memory", peak / MB, "MB", 1000)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--program", type=Path, default=Path(__file__).parents[1] / "build/bin/pulse"
    )
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return report(
            figures(args.program, args.old, args.new, Path(scratch, "patch"), args.rounds)
        )


if __name__ == "__main__":
    sys.exit(main())
