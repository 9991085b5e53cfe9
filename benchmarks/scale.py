"""Measures the time and anonymous memory of the program's commands on checkpoints of any size.

    python benchmarks/scale.py OLD NEW [--program PATH] [--scratch FOLDER]

OLD and NEW are checkpoint folders one step apart. The scratch folder needs room for 3.5 copies.
The exit status is 1 if a command takes 1 GB of memory.
"""

import argparse
import filecmp
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from figures import MB, Figure, anonymous_memory, report


def run(label: str, *command: object) -> Figure:
    os.sync()  # So that no command pays for the writes of the one before.
    started, peak = time.perf_counter(), 0
    process = os.spawnv(os.P_NOWAIT, str(command[0]), [str(word) for word in command])
    while (ended := os.wait4(process, os.WNOHANG))[0] == 0:
        peak = max(peak, anonymous_memory(process))
        time.sleep(0.005)
    taken, (_, status, usage) = time.perf_counter() - started, ended
    if status != 0:
        sys.exit(f"{label} failed")
    detail = f"{taken:.2f} s; CPU: {usage.ru_utime:.2f} s user, {usage.ru_stime:.2f} s kernel"
    return Figure(label, peak / MB, "MB", 1000, detail)


def check_and_remove(result: Path, expected: Path) -> None:
    for file in expected.glob("*.safetensors"):
        if not filecmp.cmp(file, result / file.name, shallow=False):
            sys.exit(f"{result / file.name} is wrong")
    shutil.rmtree(result)


def commands(pulse: Path, old: Path, new: Path, scratch: Path) -> Iterator[Figure]:
    patch, out, stream, state = (scratch / name for name in ("patch", "out", "stream", "state"))
    yield run("diff", pulse, "diff", old, new, "-o", patch)
    yield run("apply", pulse, "apply", old, patch, "-o", out)
    check_and_remove(out, new)
    yield run("publish, the first version", pulse, "publish", old, stream, "--state", state)
    yield run("publish, a patch", pulse, "publish", new, stream, "--state", state)
    shutil.rmtree(state)
    yield run("pull, the first version", pulse, "pull", stream, out, "--version", 0)
    yield run("pull, a patch", pulse, "pull", stream, out)
    check_and_remove(out, new)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--program", type=Path, default=Path(__file__).parents[1] / "build/bin/pulse"
    )
    parser.add_argument("--scratch", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        return report(list(commands(args.program, args.old, args.new, Path(scratch))))


if __name__ == "__main__":
    sys.exit(main())
