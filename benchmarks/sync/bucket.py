"""A stream in a loopback MinIO, behind a link of limited speed."""

import argparse
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import servers
from benchmarks.common.folders import scratch_folder
from benchmarks.common.measuring import GB
from servers.link import Direction

ANCHOR_SHARE = 0.7  # The most that an anchor of BF16 weights takes, as a share of their size.


class _LiftableDirection(Direction):
    limited = True

    def _reserve(self, size: int) -> float:
        return super()._reserve(size) if self.limited else 0


@dataclass
class Bucket:
    stream: str
    url: str
    near_url: str  # The same server, without the link.
    up: _LiftableDirection
    down: _LiftableDirection
    scratch: Path

    def limit_speed(self, limited: bool) -> None:
        self.up.limited = self.down.limited = limited


def add_link_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--megabits", type=float, default=400, help="the link's speed, each way")


def add_fast_start_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fast-start", action="store_true", help="hurry through version 0, and do not time it"
    )


@contextmanager
def slow_bucket(megabits: float, disk_needed: float) -> Iterator[Bucket]:
    """Points this process and its children at the link."""
    # Neither end may give up while the link is shut, or retries would count as upload time.
    os.environ.update(MINIO_IDLE_TIMEOUT="1h", MINIO_READ_HEADER_TIMEOUT="1h")
    with scratch_folder() as scratch:
        if disk_needed > shutil.disk_usage(scratch).free:
            sys.exit(f"this needs {disk_needed / GB:.1f} GB of free disk in {scratch.parent}")
        with servers.S3Server(scratch) as s3, servers.Link(s3.port, megabits) as link:
            link.up = up = _LiftableDirection(megabits)
            link.down = down = _LiftableDirection(megabits)
            servers.connect(link.url)
            os.environ["PULSE_STORE_STALL_TIMEOUT"] = "3600"
            yield Bucket(f"s3://{s3.create_bucket()}/run", link.url, s3.url, up, down, scratch)
