"""Syncs checkpoints through MinIO behind a slow link, as the paper's deployment does.

    PYTHONPATH=python:tests python benchmarks/headline.py CHECKPOINT CHECKPOINT... [--only PART]

The checkpoints are folders of one run, in order. Each part has a server of its own, and its phases
run one after the other, so the machine holds one copy of the model at a time.

memory  a trainer publishes its weights, and a worker patches those that it serves
files   `pulse publish` sends the folders, and `pulse pull` rebuilds them
"""

import argparse
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from commands import add_program_options, run
from figures import GB, MB, Figure, MemoryWatch, report, seconds
from states import bytes_of, mapped, size_of, tensors_of

import pulse_rl
import servers

PAPER_PATCH = "the paper, at 14 GB: 108 MB, for up to 8 steps"
# Its patch takes 2.2 s each way, so this can only be the worker's side.
PAPER_SYNC = "the paper, at 14 GB: about 4 s"
PAPER_COLD_START = "the paper, at 14 GB: about 300 s"
ANCHOR_SHARE = 0.7  # Of BF16 weights, at most.


@dataclass
class Site:
    """A new stream, the link to it, and a folder for a part's files."""

    stream: str
    link: servers.Link
    folder: Path


def phase(label: str, taken: float, detail: str = "") -> Figure:
    return Figure(label, taken, "s", None, detail)


def transfer(args: argparse.Namespace, size: int, taken: float) -> str:
    return f"{size / MB:.1f} MB, at {8 * size / MB / taken / args.megabits:.0%} of the link's rate"


def patch_size(version: int, size: int, share_changed: float, dense_bytes: int) -> Figure:
    detail = f"{share_changed:.2%} changed, {dense_bytes / size:.0f}x smaller; {PAPER_PATCH}"
    return Figure(f"version {version}: patch", size / MB, "MB", None, detail)


def publish_step(publisher: pulse_rl.Publisher, checkpoint: Path, site: Site) -> list[float]:
    """The times to encode and to upload.

    There may be no room for the trainer's weights beside the mirror, so they come from the disk a
    tensor at a time, off the clock. The link is shut meanwhile, or that would hide the upload.
    """
    loading = 0.0

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal loading
        with site.link.up.shut():
            resumed = time.perf_counter()
            for name, tensor in tensors_of(checkpoint):
                loading += time.perf_counter() - resumed
                yield name, tensor
                resumed = time.perf_counter()
            loading += time.perf_counter() - resumed

    started = time.perf_counter()
    receipt = publisher.publish(weights())
    return [time.perf_counter() - started - loading, seconds(receipt.wait)]


def trainer(args: argparse.Namespace, site: Site, sending: list[float]) -> Iterator[Figure]:
    """Appends to `sending` the time that each patch takes to reach the store."""
    watch = MemoryWatch()
    with pulse_rl.Publisher(
        site.stream, dtype=None, spool=site.folder, threads=args.threads
    ) as publisher:
        started = time.perf_counter()
        size = publisher.publish(tensors_of(args.checkpoints[0])).wait().bytes
        taken = time.perf_counter() - started
        yield phase("version 0: encode and upload", taken, transfer(args, size, taken))
        for checkpoint in args.checkpoints[1:]:
            encode, upload = publish_step(publisher, checkpoint, site)
            sending.append(encode + upload)
            (sent,) = pulse_rl.log(site.stream, last=1)
            yield patch_size(sent.version, sent.bytes, sent.share_changed, sent.dense_bytes)
            yield phase("  encode, while the trainer waits", encode)
            yield phase("  upload and commit", upload)
        yield Figure("memory that the publisher adds", watch.stop() / MB, "MB", None, "its mirror")


def worker(args: argparse.Namespace, site: Site, sending: list[float]) -> Iterator[Figure]:
    model = {name: torch.zeros_like(tensor) for name, tensor in mapped(args.checkpoints[0]).items()}
    watch = MemoryWatch()
    with pulse_rl.Subscriber(
        site.stream, target=model, spool=site.folder, threads=args.threads
    ) as subscriber:
        for version in range(len(args.checkpoints)):
            started = time.perf_counter()
            with subscriber.stage(version=version) as update:
                stage = time.perf_counter() - started
                commit = seconds(partial(update.apply_to, model))
                freeing = seconds(update.discard)
            arrival = update.info
            download = arrival.plan_seconds + arrival.download_seconds
            if version == 0:
                yield phase("cold start", stage + commit, PAPER_COLD_START)
            else:
                total = sending[version - 1] + stage + commit
                yield phase(f"version {version}: sync, from encode to commit", total)
                yield phase("  the worker's side", stage + commit, PAPER_SYNC)
            yield phase("  download", download, transfer(args, arrival.downloaded_bytes, download))
            yield phase("  verify and stage, beyond the download", stage - download)
            yield phase("  commit, while the engine pauses", commit)
            yield phase("  afterwards, to free the spool and the changes", freeing)
    yield Figure(
        "memory that the subscriber adds", watch.stop() / MB, "MB", None, "beside the model"
    )
    for name, tensor in tensors_of(args.checkpoints[-1]):
        if not torch.equal(bytes_of(tensor), bytes_of(model[name])):
            sys.exit(f"the worker's {name} is wrong")
    print("the worker's weights are the last checkpoint's, bit for bit", flush=True)


def memory(args: argparse.Namespace, site: Site) -> Iterator[Figure]:
    sending: list[float] = []
    yield from trainer(args, site, sending)
    yield from worker(args, site, sending)


def hashes_of(checkpoint: Path) -> dict[str, bytes]:
    hashes = {}
    for path in checkpoint.glob("*.safetensors"):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").digest()
    return hashes


def files(args: argparse.Namespace, site: Site) -> Iterator[Figure]:
    state, pulled = site.folder / "state", site.folder / "pulled"
    sending = []
    for version, checkpoint in enumerate(args.checkpoints):
        publish = run(args, "publish", checkpoint, site.stream, "--state", state)
        sent = publish.result
        sending.append(publish.seconds)
        if version == 0:
            detail = transfer(args, sent["bytes"], publish.seconds)
            yield phase("version 0: publish", publish.seconds, detail)
        else:
            yield patch_size(version, sent["bytes"], sent["share_changed"], sent["dense_bytes"])
            yield phase("  publish", publish.seconds, publish.cpu)
        yield phase("  read and encode", sent["encode_seconds"])
        yield phase("  upload and commit, beyond that", sent["upload_seconds"])
        yield Figure("  peak memory", publish.peak_memory / MB, "MB", None, "its mirror is a file")
        if version == len(args.checkpoints) - 1:
            expected = hashes_of(checkpoint)
        if args.delete_checkpoints:
            shutil.rmtree(checkpoint)
    shutil.rmtree(state)

    for version, sent_in in enumerate(sending):
        pull = run(args, "pull", site.stream, pulled, "--version", version)
        if version == 0:
            yield phase("cold start", pull.seconds, PAPER_COLD_START)
        else:
            yield phase(f"version {version}: sync, publish and pull", sent_in + pull.seconds)
            yield phase("  pull", pull.seconds, pull.cpu)
        arrival = pull.result
        download = arrival["plan_seconds"] + arrival["download_seconds"]
        beyond = max(0, arrival["apply_seconds"] - arrival["download_seconds"])
        yield phase("  download", download, transfer(args, arrival["downloaded_bytes"], download))
        yield phase("  verify and write a new folder, beyond that", beyond)
        yield phase("  swap it in, and delete the old", arrival["commit_seconds"])
        yield Figure("  peak memory", pull.peak_memory / MB, "MB")
    if hashes_of(pulled) != expected:
        sys.exit("the pulled folder is wrong")
    print("the pulled folder is the last checkpoint, byte for byte", flush=True)


PARTS = {part.__name__: part for part in (memory, files)}


def available_memory() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))


def check_room(args: argparse.Namespace, size: int) -> None:
    """Exits unless the disk and the memory will last to the end."""
    freed = sum(
        args.delete_checkpoints and checkpoint.stat().st_dev == args.scratch.stat().st_dev
        for checkpoint in args.checkpoints
    )
    # Beside the store's anchor: the worker's spool; or a mirror, and later two pulled folders.
    copies = {"memory": ANCHOR_SHARE, "files": max(1, 2 - freed)}
    disk = (ANCHOR_SHARE + max(copies[part] for part in args.only)) * size + 2 * GB
    held = 1.1 * size * ("memory" in args.only) + GB
    for name, needed, free in (
        (f"disk in {args.scratch}", disk, shutil.disk_usage(args.scratch).free),
        ("memory", held, available_memory()),
    ):
        print(f"{name}: {needed / GB:.1f} GB needed, {free / GB:.1f} GB free", flush=True)
        if needed > free:
            sys.exit(f"there is not enough {name}; see --help for ways to need less")


def measure(args: argparse.Namespace) -> Iterator[Figure]:
    # Neither end may give up while the link is shut, or retries would count as upload time.
    os.environ.update(MINIO_IDLE_TIMEOUT="1h", MINIO_READ_HEADER_TIMEOUT="1h")
    for name, part in PARTS.items():
        if name not in args.only:
            continue
        print(f"\n{name}", flush=True)
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.scratch)))
            s3 = stack.enter_context(servers.S3Server(folder))
            link = stack.enter_context(servers.Link(s3.port, args.megabits))
            servers.connect(link.url)
            os.environ["PULSE_STORE_STALL_TIMEOUT"] = "3600"
            yield from part(args, Site(f"s3://{s3.create_bucket()}/run", link, folder))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoints", type=Path, nargs="+", metavar="CHECKPOINT")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--megabits", type=float, default=400, help="of the link, each way")
    parser.add_argument(
        "--delete-checkpoints",
        action="store_true",
        help="to save disk, the files part deletes each checkpoint once it is published",
    )
    add_program_options(parser)
    args = parser.parse_args()
    args.scratch = args.scratch or Path(tempfile.gettempdir())
    if len(args.checkpoints) < 2:
        parser.error("give at least two checkpoints")
    if not args.scratch.is_dir():
        parser.error(f"there is no folder {args.scratch}")
    if "files" in args.only and not os.access(args.program, os.X_OK):
        parser.error(f"there is no program at {args.program}: run `make build`")
    size = max(size_of(mapped(checkpoint)) for checkpoint in args.checkpoints)
    print(f"{size / GB:.2f} GB, {args.megabits:g} Mbit/s, threads: {args.threads}")
    check_room(args, size)
    return report(measure(args))


if __name__ == "__main__":
    sys.exit(main())
