"""Times a new worker's start on a stream with a base, from its first request to a live model.

The stream is the longest route of `sync.base_model`, stretched. The control is a worker that lacks
the base, which must be refused.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

import pulse_rl
from benchmarks.common.checkpoints import State, Step, copies_for
from benchmarks.common.folders import WORK, scratch_folder
from benchmarks.common.measuring import GB, MB, require_memory
from benchmarks.common.report import Figure, new_parser, report
from benchmarks.common.training import Run
from servers.link import Link
from servers.static import StaticServer

from .base_model import add_run_argument, chosen_run, longest_route, publish_on_base, stream_on_base
from .bucket import add_link_argument
from .step import Received, receive

MOST_SECONDS_AT_14_GB = 30


def stretched(run: Run, step: int, folder: Path, copies: int) -> Step:
    checkpoint = run.pull(step, folder)
    return Step(checkpoint, checkpoint, copies)


def prepare(run: Run, folder: Path, copies: int) -> None:
    """Writes the base, and a stream whose version 0 is the route's anchor."""
    if not stream_on_base(run).exists():
        publish_on_base(run)
    route = longest_route(stream_on_base(run))
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "base").mkdir(parents=True)
    with scratch_folder() as scratch:
        for number, (name, tensor) in enumerate(
            stretched(run, 0, scratch / "step", copies).tensors(0)
        ):
            save_file({name: tensor}, folder / f"base/part{number}.safetensors")
        # The route has no second anchor, so the stream must get none.
        with pulse_rl.Publisher(
            folder / "unfinished", base=folder / "base", anchor_every=10**6
        ) as publisher:
            for step in range(route.anchor, route.step + 1):
                publisher.publish(
                    stretched(run, step, scratch / "step", copies).tensors(0), step=step
                )
    (folder / "unfinished").rename(folder / "stream")


def start(url: str, model: State, version: int, seed: Path | None) -> Received:
    with pulse_rl.Subscriber(url, target=model, seed=seed, spool=WORK) as subscriber:
        return receive(subscriber, model, version)


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    run = chosen_run(args)
    one_copy = pulse_rl.log(run.stream, last=1)[0].dense_bytes
    copies = copies_for(args.gigabytes, one_copy)
    require_memory(1.05 * copies * one_copy + GB)
    folder = WORK / f"cold-start-{args.steps}-{copies}"
    if not (folder / "stream").exists():
        prepare(run, folder, copies)
    if args.prepare_only:
        return
    newest = pulse_rl.log(folder / "stream", last=1)[0]
    yield Figure("weights", newest.dense_bytes / MB, "MB")
    yield Figure("patches after the anchor", newest.version, "")
    target = MOST_SECONDS_AT_14_GB if (args.gigabytes, args.megabits) == (14, 400) else None
    with scratch_folder() as scratch, StaticServer(folder / "stream") as store:
        model = stretched(run, 0, scratch / "first", copies).load(0)
        expected = stretched(run, newest.step, scratch / "last", copies)
        for place, seed in (("its own model", None), ("a seed on disk", folder / "base")):
            with Link(store.port, args.megabits) as link:
                taken = start(link.url, model, newest.version, seed)
            expected.check(model, 0)
            yield Figure(f"base in {place}: cold start", taken.total, "s", at_most=target)
            yield Figure(f"base in {place}: pause", taken.pause, "s")
            yield Figure(f"base in {place}: downloaded", link.down.bytes / MB, "MB")
            for tensor in model.values():
                tensor.zero_()
        try:
            start(store.url, model, newest.version, None)
        except pulse_rl.WrongBaseError:
            return
        sys.exit("a worker with no base was not refused")


def main() -> int:
    parser = new_parser(__doc__)
    add_run_argument(parser)
    add_link_argument(parser)
    parser.add_argument("--gigabytes", type=float, default=14, help="the size to stretch to")
    parser.add_argument(
        "--prepare-only",
        action="store_true",
        help="make the base and the stream, which later runs reuse",
    )
    args = parser.parse_args()
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
