"""Running the `pulse` program, and measuring what it takes."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from figures import MemoryWatch


@dataclass
class Run:
    result: dict[str, Any]  # What the command printed under --json.
    seconds: float
    user_seconds: float
    kernel_seconds: float
    peak_memory: int  # Anonymous: the page cache is not counted.
    bytes_read: int  # By system calls, so not through a mapped mirror.
    bytes_written: int

    @property
    def cpu(self) -> str:
        return f"CPU: {self.user_seconds:.2f} s user, {self.kernel_seconds:.2f} s kernel"


def add_program_options(parser: argparse.ArgumentParser) -> None:
    built = Path(__file__).parents[1] / "build/bin/pulse"
    parser.add_argument("--program", type=Path, default=os.environ.get("PULSE_BIN", built))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--scratch", type=Path, help="for temporary files")


def run(args: argparse.Namespace, *words: object) -> Run:
    command = [str(word) for word in (args.program, *words, "--threads", args.threads)]
    os.sync()  # So that no command pays for the writes of the one before.
    started = time.perf_counter()
    with subprocess.Popen([*command, "--json", "--quiet"], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        watch = MemoryWatch(process.pid)
        printed = process.stdout.read()
        # The counts can be read only until the process is reaped.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        taken = time.perf_counter() - started
        peak = watch.stop()
        lines = Path(f"/proc/{process.pid}/io").read_text().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"pulse {words[0]} failed")
    counts = {name: int(count) for name, count in (line.split(": ") for line in lines)}
    times = taken, usage.ru_utime, usage.ru_stime
    return Run(json.loads(printed), *times, peak, counts["rchar"], counts["wchar"])
