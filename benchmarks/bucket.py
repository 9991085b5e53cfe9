"""Measures a running stream: a live reader's lag, the upload a step, and requests.

    PYTHONPATH=python:tests python benchmarks/bucket.py OLD NEW [--paper BYTES SECONDS]

OLD and NEW are checkpoint folders one step apart. The trainer alternates between them. --paper is
the size and encoding time of that step under the paper's method. The exit status is 1 if a target
is missed.
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from figures import MB, Figure, report, seconds
from states import load, size_of

import pulse_rl
import servers

PAPER_ANCHOR_EVERY = 50
POLL = 0.25


def read(url: str, stream: str, folder: Path | None, results: Connection) -> None:
    """Reports when it has each version, verified: in a mirror, or in `folder`."""
    servers.connect(url)
    subscriber = pulse_rl.Subscriber(stream, poll=POLL)
    puller = pulse_rl.Puller(stream, folder) if folder else None
    while True:
        if puller is None:
            with subscriber.stage() as update:
                results.send((time.monotonic(), update.digest))
                update.commit()
        elif arrival := puller.pull():
            results.send((time.monotonic(), arrival.digest))
        else:
            time.sleep(POLL)


@contextmanager
def reader(url: str, stream: str, folder: Path | None) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=read, args=(url, stream, folder, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def link(args: argparse.Namespace, s3: servers.S3Server) -> Iterator[Figure]:
    states = [load(args.old), load(args.new)]
    rate = args.megabits * MB / 8
    dense_seconds = 2 * size_of(states[0]) / rate
    paper_seconds = args.paper[1] + 2 * args.paper[0] / rate if args.paper else None
    stream = f"s3://{s3.create_bucket()}/link"

    with servers.Link(s3.port, args.megabits) as wire, tempfile.TemporaryDirectory() as scratch:
        servers.connect(wire.url)
        publisher = pulse_rl.Publisher(stream, dtype=None)
        publisher.publish(states[0]).wait()
        turn = 0
        for place, folder in (("memory", None), ("files", Path(scratch, "model"))):
            with reader(wire.url, stream, folder) as arrivals:
                arrivals.recv()  # The cold start, which headline.py measures.
                times = []
                for _ in range(args.rounds):
                    # So that steps fall anywhere between two polls.
                    time.sleep(1 + random.random())
                    turn += 1
                    started = time.monotonic()
                    sent = publisher.publish(states[turn % 2])
                    arrived, digest = arrivals.recv()
                    if digest != sent.digest:
                        sys.exit("the reader has another version")
                    times.append(arrived - started)
            median = statistics.median(times)
            yield Figure(f"publish to verified, in {place}", median * 1e3, "ms")
            for name, baseline, most in (
                ("the paper's", paper_seconds, 50),
                ("a dense copy's", dense_seconds, 4),
            ):
                if baseline:
                    yield Figure(
                        f"  of {name}",
                        100 * median / baseline,
                        "%",
                        None if folder else most,
                        f"{baseline:.2f} s",
                    )
        # The anchor's compression starts as this returns, while the patch is still on its way.
        publisher.publish(states[(turn + 1) % 2], anchor=True)
        before = wire.up.bytes
        taken = seconds(publisher.close)
        size = wire.up.bytes - before
        label = "a later anchor, compression included, of the link"
        detail = f"{size / MB:.0f} MB in {taken:.1f} s"
        yield Figure(label, 100 * size / taken / rate, "%", 90, detail, at_least=True)


def upload(args: argparse.Namespace, s3: servers.S3Server) -> Iterator[Figure]:
    """All that is stored from one anchor to the next, under the default rule."""
    states = [load(args.old), load(args.new)]
    bucket = s3.create_bucket()
    servers.connect(s3.url)
    with pulse_rl.Publisher(f"s3://{bucket}/upload", dtype=None) as publisher:
        publisher.publish(states[0]).wait()
        first = sum(s3.sizes(bucket).values())
        steps = 0
        while len(s3.sizes(bucket, "upload/anchors/")) < 2:
            steps += 1
            publisher.publish(states[steps % 2])
            publisher.flush()
    each = (sum(s3.sizes(bucket).values()) - first) / steps
    yield Figure(
        "upload per step, with its share of an anchor", each / MB, "MB", None, f"{steps} steps"
    )
    if args.paper:
        paper = args.paper[0] + size_of(states[0]) / PAPER_ANCHOR_EVERY
        yield Figure("  of the paper's", 100 * each / paper, "%", 25, f"{paper / MB:.1f} MB")


def requests(_: argparse.Namespace, __: servers.S3Server) -> Iterator[Figure]:
    """A real stream of 10,000 versions, read over HTTP, where the server counts."""
    versions, polls = 10_000, 320
    with tempfile.TemporaryDirectory() as folder, servers.StaticServer(Path(folder)) as web:
        servers.connect(web.url)
        weights = np.random.default_rng(0).integers(0, 1 << 16, 4096, np.uint16)
        with pulse_rl.Publisher(folder) as publisher:
            for step in range(versions):
                weights[step % weights.size] += 1
                publisher.publish({"w": weights})

        def count(call: Callable[[], object]) -> int:
            web.reset()
            call()
            return web.count()

        with (
            tempfile.TemporaryDirectory() as out,
            pulse_rl.Puller(web.url, Path(out, "m")) as puller,
        ):
            yield Figure(
                f"requests for a cold pull, of {versions} versions", count(puller.pull), ""
            )
            idle = sum(count(puller.pull) for _ in range(polls))
            yield Figure("requests for an idle poll", idle / polls, "x", 1.25)
        read_head = partial(pulse_rl.log, web.url, last=1)
        yield Figure("requests to read the newest version", count(read_head), "", 36)
        Path(folder, "latest").unlink()
        yield Figure("  with the hint lost", count(read_head), "", 36)


PARTS = {part.__name__: part for part in (link, upload, requests)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--paper", nargs=2, type=float, metavar=("BYTES", "SECONDS"))
    parser.add_argument("--megabits", type=float, default=400)
    parser.add_argument("--rounds", type=int, default=11, help="steps of which medians are taken")
    args = parser.parse_args()
    with servers.S3Server() as s3:
        return report(figure for name in args.only for figure in PARTS[name](args, s3))


if __name__ == "__main__":
    sys.exit(main())
