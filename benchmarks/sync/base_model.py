"""Publishes a real run on its base model, and measures the store and a cold worker's download.

The control is the same run with no base, which must miss both targets.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pulse_rl
from benchmarks.common.folders import WORK, scratch_folder
from benchmarks.common.measuring import MB
from benchmarks.common.program import pulse
from benchmarks.common.report import Figure, new_parser, positive, report
from benchmarks.common.training import MODEL, Recipe, Run, fastest_compute
from servers.link import Link
from servers.static import StaticServer

MOST_DOWNLOADED_PERCENT = 5
FAST_MEGABITS = 4000  # The link is there only to count bytes.


@dataclass(frozen=True)
class Route:
    """What a cold worker takes to reach `step`."""

    anchor: int
    step: int
    bytes: int


def add_run_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=100, help="of the run")


def chosen_run(args: argparse.Namespace) -> Run:
    """It has the weights and the learning rate that `pulse-rl train` has by default."""
    return Run(Recipe(MODEL, args.steps, "master", 3e-6), WORK, fastest_compute())


def stream_on_base(run: Run) -> Path:
    return run.stream.with_name("stream-on-base")


def publish_on_base(run: Run) -> None:
    shutil.rmtree(stream_on_base(run), ignore_errors=True)
    with pulse_rl.Subscriber(run.stream) as recorded:
        files = recorded.stage(step=0).side_files()
        files = {name: data for name, data in files.items() if "safetensors" not in name}
        with pulse_rl.Publisher(
            stream_on_base(run), base=f"hf://{MODEL}", side_files=files
        ) as publisher:
            for step in range(run.recipe.steps + 1):
                with recorded.stage(step=step) as update:
                    publisher.publish(update.tensors(changed_only=False), aliases=update.aliases)
                # A real step takes seconds, in which an anchor of this size is uploaded.
                publisher.flush()


def longest_route(stream: Path) -> Route:
    routes: list[Route] = []
    log = subprocess.run(["pulse", "log", stream, "--json"], capture_output=True, check=True)
    for entry in map(json.loads, log.stdout.splitlines()):
        if entry["anchor_bytes"]:
            routes.append(Route(entry["step"], entry["step"], entry["anchor_bytes"]))
        else:
            routes.append(
                Route(routes[-1].anchor, entry["step"], routes[-1].bytes + entry["bytes"])
            )
    return max(routes, key=lambda route: route.bytes)


def cold_download(stream: Path, step: int, digest: str) -> int:
    """All that the store sends to a new worker, headers included."""
    with (
        scratch_folder() as out,
        StaticServer(stream) as store,
        Link(store.port, FAST_MEGABITS) as link,
    ):
        pulse("pull", link.url, out / "model", "--step", step, HF_HUB_OFFLINE="1")
        if pulse("verify", out / "model").result["digest"] != digest:
            sys.exit(f"the worker's weights at step {step} are not the trainer's")
        return link.down.bytes


def bounded(label: str, percent: float, bound: float, has_base: bool) -> Figure:
    return Figure(label, percent, "%", bound if has_base else None, None if has_base else bound)


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    run = chosen_run(args)
    versions = {version.step: version for version in pulse_rl.log(run.stream)}
    dense = versions[0].dense_bytes
    publish_on_base(run)
    worst = longest_route(stream_on_base(run))
    yield Figure("a dense copy", dense / MB, "MB")
    yield Figure("a full copy, compressed", versions[0].bytes / MB, "MB")
    yield Figure("step of the longest route", worst.step, "")
    for name, stream in (("with the base", stream_on_base(run)), ("with no base", run.stream)):
        has_base = stream != run.stream
        for label, step in (("the last step", args.steps), ("the longest route", worst.step)):
            share = 100 * cold_download(stream, step, versions[step].digest) / dense
            yield bounded(
                f"{name}: cold download at {label}", share, MOST_DOWNLOADED_PERCENT, has_base
            )
        stored = sum(path.stat().st_size for path in stream.rglob("*") if path.is_file())
        # The bound is one compressed copy, since even the control takes less than a raw one.
        yield bounded(
            f"{name}: stored", 100 * stored / dense, 100 * versions[0].bytes / dense, has_base
        )


def main() -> int:
    parser = new_parser(__doc__)
    add_run_argument(parser)
    args = parser.parse_args()
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
