"""Measures how long the trainer waits when every request to the store takes one more second.

A trainer, two workers and a validator run as separate processes, over a loopback MinIO.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import servers
from benchmarks.common.folders import scratch_folder
from benchmarks.common.report import Figure, Raw, Result, new_parser, positive, report
from pulse_rl._rl.roles.events import Event, describe
from pulse_rl._rl.roles.local_folder import CONFIG, prepare_folder
from pulse_rl._rl.roles.settings import DEFAULT_MODEL
from servers.message import Request, Response


class SlowProxy(servers.S3Proxy):
    def answer(self, request: Request) -> Response:
        time.sleep(1)
        return super().answer(request)


class Run:
    def __init__(self, url: str, settings: dict[str, Any], stack: ExitStack) -> None:
        folder = stack.enter_context(scratch_folder())
        self._roles = []
        for role, key in prepare_folder(folder, 2, settings, kept=False):
            log = key.with_suffix(".jsonl")
            command = [sys.executable, "-m", "pulse_rl", role, str(folder / CONFIG), "--json"]
            with log.open("w") as out:
                process = subprocess.Popen(
                    [*command, f"--key={key}", "--die-with-stdin"],
                    stdin=subprocess.PIPE,
                    stdout=out,
                    env=servers.aws_environment(url),
                )
            stack.enter_context(process)
            self._roles.append((role, log, process))
        self.lines: list[Event] = []  # The trainer's events so far, one for each window.

    def events(self, role: str) -> list[list[Event]]:
        texts = (log.read_text() for name, log, _ in self._roles if name == role)
        return [list(map(json.loads, text.split("\n")[:-1])) for text in texts]

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            time.sleep(0.5)
            for role, _, process in self._roles:
                if process.poll() is not None:
                    sys.exit(f"the {role} exited with status {process.returncode}")
            for line in self.events("trainer")[0][len(self.lines) :]:
                print(describe(line), file=sys.stderr, flush=True)
                self.lines.append(line)

    def agreement(self, lines: list[Event]) -> Iterator[Figure]:
        """Compares the digests of the workers' live models with those that were published."""
        published = {line["version"]: line["digest"] for line in lines}

        def held() -> list[dict[int, str]]:
            workers = self.events("worker")
            return [{e["version"]: e["digest"] for e in own if "digest" in e} for own in workers]

        self.wait_until(lambda: all(max(own, default=-1) >= max(published) for own in held()))
        matches = [own.get(v) == digest for own in held() for v, digest in published.items()]
        detail = f"{sum(matches)} of {len(matches)}"
        share = 100 * statistics.fmean(matches)
        yield Figure("digests that match", share, "%", at_least=100, detail=detail)
        accepted, rejected = (sum(line[key] for line in lines) for key in ("accepted", "rejected"))
        share = 100 * accepted / (accepted + rejected)
        detail = f"{accepted} of {accepted + rejected}"
        yield Figure("rollouts accepted", share, "%", at_least=99.5, detail=detail)


def measure(args: argparse.Namespace, s3: servers.S3Server) -> Iterator[Result]:
    """Waits are counted only after the buffer has first held a whole batch."""
    settings = {
        "bucket": f"s3://{s3.create_bucket()}/run",
        "poll": 0.25,
        "model.name": args.model,
        "model.compute": args.compute,
        "sampling.prompts": 8,
        "windows.groups": 8,
        "windows.open": 16,
        "buffer.uses": args.uses,
        "trainer.save_every": 20,
        "worker.audit": True,
    }
    with ExitStack() as stack:
        run = Run(stack.enter_context(SlowProxy(s3)).url, settings, stack)

        def since_filled() -> list[Event]:
            filled = [line["buffer"] >= settings["sampling.prompts"] for line in run.lines]
            return run.lines[filled.index(True) + 1 :] if any(filled) else []

        run.wait_until(lambda: len(since_filled()) >= args.windows)
        lines, all_lines = since_filled()[: args.windows], list(run.lines)
        yield Raw("windows", all_lines)
        seconds, steps = (sum(line[key] for line in lines) for key in ("seconds", "steps"))
        waits = {
            cause: sum(line["waited_seconds"][cause] for line in lines)
            for cause in lines[0]["waited_seconds"]
        }
        share = 100 * (waits["rollouts"] + waits["publishing"]) / seconds
        detail = f"{steps} steps in {seconds:.0f} s"
        yield Figure(
            "trainer's wait for a store of one second a request",
            share,
            "%",
            at_most=2,
            detail=detail,
        )
        for cause in ("rollouts", "publishing"):
            yield Figure(f"its wait for {cause}", 1e3 * waits[cause], "ms")
        detail = f"about {steps // 20} checkpoints, one every 20 steps"
        yield Figure("its wait for its own disk", 100 * waits["disk"] / seconds, "%", detail=detail)
        yield from run.agreement(all_lines)


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--compute", choices=("auto", "bf16", "fp32"), default="auto")
    add("--windows", type=positive, default=10, help="that are timed")
    add("--uses", type=positive, default=8, help="steps that train on a group")
    args = parser.parse_args()
    with servers.S3Server() as s3:
        return report(args, measure(args, s3))


if __name__ == "__main__":
    sys.exit(main())
