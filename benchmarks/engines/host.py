"""Measures the memory and the downloads that PULSE adds to a host of a real vLLM server.

The memory is that of the follower and the host's service, and the growth of the server's processes.
The steady figure is the most at any moment of the ordinary steps, and the peak includes the first
load. A `context` stream must show at least one mirror, and a first load many patches' worth of
bytes, or else the measuring is at fault.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from integrations.real_engines import RealVllm

import pulse_rl
import servers
from benchmarks.common.folders import scratch_folder
from benchmarks.common.measuring import GB, require_memory
from benchmarks.common.report import Figure, new_parser, positive, report

from .models import VLLM_OPTIONS, Model

_MEMORY_TARGETS = {"values": 0.15, "context": 1.15}
# Beside the patch come a manifest and a hint, for the follower and for the service.
_DOWNLOAD_TARGET = 1.01


class CountingServer(servers.StaticServer):
    sent = 0

    def answer(self, request: Any) -> Any:
        response = super().answer(request)
        self.sent += len(response.body)
        return response


def host_memory(session: int, mark: bytes) -> int:
    """Of the server's processes, and of those whose environment has the mark."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, StopIteration):
            in_server = os.getsid(int(process.name)) == session
            if not in_server and mark not in (process / "environ").read_bytes():
                continue
            status = (process / "status").read_text().splitlines()
            total += (
                next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) << 10
            )
            if not in_server:  # The ranks map the service's mirror, which counts once.
                files = [f for f in (process / "fd").iterdir() if "memfd:" in str(f.readlink())]
                total += sum(file.stat().st_blocks * 512 for file in files)
    return total


@contextmanager
def sampling(measure: Callable[[], int]) -> Iterator[list[int]]:
    samples, stop = [measure()], threading.Event()

    def sample() -> None:
        while not stop.wait(0.05):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        stop.set()
        thread.join()


@contextmanager
def following(stream: str, server: str, variables: dict[str, str]) -> Iterator[Callable[[], Any]]:
    """Gives a function that waits for the next version to be served."""
    command = [sys.executable, "-m", "pulse_rl", "follow", stream, server, "--json"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as follower:
        lines = follower.stdout
        assert lines is not None
        try:
            yield lambda: json.loads(lines.readline())
        finally:
            follower.terminate()


def publish(args: argparse.Namespace, scratch: Path) -> int:
    """Makes a stream for each codec, and returns the model's size."""
    model = Model("dense", args.gigabytes)
    with (
        model.publisher(scratch / "values", "values") as values,
        model.publisher(scratch / "context") as context,
    ):
        pulse_rl.pull(scratch / "context", scratch / "start")
        for _ in range(args.steps):
            model.step()
            for publisher in (values, context):
                publisher.publish(model.weights).wait()
    return model.bytes


@contextmanager
def one_version_at_a_time(stream: Path) -> Iterator[Callable[[int], None]]:
    """Hides the versions after 0, and gives a function that brings one back."""
    _, *later = sorted(file for file in (stream / "versions").rglob("*") if file.is_file())
    (stream / "latest").unlink(missing_ok=True)
    hidden = [file.rename(stream.parent / f"hidden-{file.name}") for file in later]

    def show(version: int) -> None:
        hidden[version - 1].rename(later[version - 1])

    yield show


def follow(
    args: argparse.Namespace, stream: Path, server: Any, variables: dict[str, str], size: int
) -> Iterator[Figure]:
    mark = variables["PULSE_BENCH_MARK"].encode()
    patches = sum(info.bytes for info in pulse_rl.log(stream) if info.version > 0)
    with (
        one_version_at_a_time(stream) as show,
        CountingServer(stream) as web,
        sampling(lambda: host_memory(server.process_id, mark)) as samples,
        following(web.url, server.url, variables) as next_version,
    ):
        next_version()
        first_load, first_sample, web.sent = web.sent, len(samples), 0
        for version in range(1, args.steps + 1):
            show(version)
            if (served := next_version())["version"] != version or served["load"]["reloaded"]:
                sys.exit(f"version {version} was not patched in place: {served}")
    if first_load < 10 * patches / args.steps:
        sys.exit("the count of bytes missed the first load")
    added = [(sample - samples[0]) / size for sample in samples]
    most, least = _MEMORY_TARGETS[stream.name], 1 if stream.name == "context" else None
    yield Figure("memory", max(added[first_sample:]), "", at_most=most, at_least=least)
    yield Figure("peak memory", max(added), "")
    yield Figure("download", web.sent / patches, "", at_most=_DOWNLOAD_TARGET, at_least=1)


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    with scratch_folder() as scratch:
        size = publish(args, scratch)
        variables = {"PULSE_BENCH_MARK": str(scratch), "PULSE_MIRROR_LINGER": "0"}
        plugin = ("--weight-transfer-config", '{"backend": "pulse"}')
        for codec in ("context", "values"):
            for ranks in args.ranks:
                options = (*VLLM_OPTIONS, *plugin, "-tp", str(ranks))
                start = scratch / "start"
                with RealVllm(scratch, *options, checkpoint=start, variables=variables) as server:
                    for figure in follow(args, scratch / codec, server, variables, size):
                        figure.label = f"`{codec}`, {ranks}: {figure.label}"
                        yield figure


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--gigabytes", type=float, default=1, help="the model's size")
    parser.add_argument("--steps", type=positive, default=3)
    parser.add_argument("--ranks", nargs="+", type=positive, default=[1, 2, 4])
    args = parser.parse_args()
    require_memory(3 * args.gigabytes * GB + max(args.ranks) * GB)
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
