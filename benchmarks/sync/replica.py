"""Counts the bytes that many followers draw across a slow link, with a replica and without.

The stream is in a bucket behind the link. With a replica, `pulse copy --follow` fills a folder that
a web server gives to the followers, which have the bucket as their fallback. In the control they
read the bucket themselves, and so must miss the target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import servers
from benchmarks.common.checkpoints import add_step_arguments, check_folder, chosen_step
from benchmarks.common.measuring import MB
from benchmarks.common.program import pulse
from benchmarks.common.report import Figure, new_parser, positive, report

from .bucket import Bucket, add_link_argument, slow_bucket

POLL_SECONDS = 0.25
# Besides the objects, the link carries HTTP headers, and the answers to idle polls.
MOST_COPIES = 1.1


@dataclass
class Run:
    copies: float  # The bytes that crossed the link to readers, over the bytes of the stream.
    link_bytes: int
    follower_lags: list[float]
    replica_lags: list[float]


@contextmanager
def following(*words: object) -> Iterator[IO[str]]:
    """Runs a command with --follow, and gives its lines of JSON."""
    command = [os.environ.get("PULSE_BIN") or "pulse", *map(str, words)]
    command += ["--follow", "--poll", str(POLL_SECONDS), "--json", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            yield process.stdout
        finally:
            process.terminate()


def arrival(lines: IO[str], version: int) -> dict[str, Any]:
    for line in map(json.loads, lines):
        if line["version"] == version:
            return dict(line)
    sys.exit(f"a follower ended before version {version}")


def serve(args: argparse.Namespace, bucket: Bucket, pair: tuple[Path, Path], name: str) -> Run:
    stream, scratch = f"{bucket.stream}/{name}", bucket.scratch / name
    folders = [scratch / f"worker-{number}" for number in range(args.followers)]
    follower_lags, replica_lags = [], []

    def publish(version: int) -> int:
        """The trainer is on the bucket's side of the link."""
        words = ("publish", pair[version % 2], stream, "--state", scratch / "state")
        return int(pulse(*words, AWS_ENDPOINT_URL=bucket.near_url).result["bytes"])

    stored, before = publish(0), bucket.down.bytes
    with ExitStack() as stack:
        copier, source = None, [stream]
        if name == "replica":
            copier = stack.enter_context(following("copy", stream, scratch / "www"))
            arrival(copier, 0)
            web = stack.enter_context(servers.StaticServer(scratch / "www"))
            source = [web.url, "--fallback", stream]
        followers = [
            stack.enter_context(following("pull", source[0], folder, *source[1:], "--threads", 1))
            for folder in folders
        ]
        for lines in followers:
            arrival(lines, 0)
        for version in range(1, args.steps + 1):
            time.sleep(POLL_SECONDS * version / args.steps)  # So that commits fall all over a poll.
            stored += publish(version)
            follower_lags.append(max(arrival(each, version)["lag_seconds"] for each in followers))
            if copier is not None:
                replica_lags.append(arrival(copier, version)["lag_seconds"])
    for folder in folders:
        check_folder(folder, pair[args.steps % 2])
    crossed = bucket.down.bytes - before
    return Run(crossed / stored, crossed, follower_lags, replica_lags)


def one_transfer(bucket: Bucket, pair: tuple[Path, Path], rounds: int) -> list[float]:
    """The times that a single `pulse copy` takes over one new patch."""
    stream, scratch = f"{bucket.stream}/transfer", bucket.scratch / "transfer"
    seconds = []
    for version in range(rounds + 1):
        words = ("publish", pair[version % 2], stream, "--state", scratch / "state")
        pulse(*words, AWS_ENDPOINT_URL=bucket.near_url)
        seconds.append(pulse("copy", stream, scratch / "replica").seconds)
    return seconds[1:]


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    step = chosen_step(args)
    with slow_bucket(args.megabits, (4 * args.followers + 10) * step.bytes) as bucket:
        pair = step.folders(bucket.scratch)
        yield Figure("dense size", step.bytes / MB, "MB")
        transfers = one_transfer(bucket, pair, args.steps)
        yield Figure("one transfer", statistics.median(transfers), "s", samples=transfers)
        for name in ("replica", "control"):
            run = serve(args, bucket, pair, name)
            most, least = (MOST_COPIES, None) if name == "replica" else (None, args.followers)
            yield Figure(f"{name}: copies across the link", run.copies, "x", most, least)
            yield Figure(f"{name}: bytes across the link", run.link_bytes / MB, "MB")
            lags = run.follower_lags
            yield Figure(f"{name}: last follower's lag", statistics.median(lags), "s", samples=lags)
            if lags := run.replica_lags:
                bound = POLL_SECONDS + max(transfers)
                yield Figure("the replica's longest lag", max(lags), "s", bound, samples=lags)


def main() -> int:
    parser = new_parser(__doc__)
    add_step_arguments(parser, gigabytes=0.02)
    add_link_argument(parser)
    parser.add_argument("--followers", type=positive, default=24)
    parser.add_argument("--steps", type=positive, default=8)
    args = parser.parse_args()
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
