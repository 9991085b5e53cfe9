"""The arguments and the loop of `pulse-rl relay`."""

import argparse
import json
import logging
import signal
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

from pulse_rl._errors import InvalidArgumentError, NotFoundError, PulseError
from pulse_rl._outage import follower_retries, may_pass
from pulse_rl._publish.publisher import Publisher
from pulse_rl._receive.puller import Puller
from pulse_rl._records import VersionInfo
from pulse_rl._retries import Retries
from pulse_rl.integrations._reader_flags import READER_FLAGS, add_reader_flags, reader_keywords
from pulse_rl.integrations._relay import prime_rl
from pulse_rl.integrations._relay.folders import STEP, StepFolders
from pulse_rl.integrations._relay.receiving import FolderReceiver
from pulse_rl.integrations._relay.sending import FolderSender, UnloadableError
from pulse_rl.integrations._relay.wandb_log import WandbLog

DESCRIPTION = "Carry a trainer's checkpoint folders into a stream, or out of one."
EXAMPLES = {
    "Beside the trainer, publish each step once it holds the file STABLE": (
        "pulse-rl relay 'outputs/broadcasts/step_{step}' s3://runs/math --marker STABLE"
    ),
    "At another site, make the same folders": (
        "pulse-rl relay s3://runs/math 'outputs/broadcasts/step_{step}' --marker STABLE"
    ),
}
_SENDING_FLAGS = ("key", "base", "dtype", "state", "gc")
_RECEIVING_FLAGS = (*READER_FLAGS, "keep")
_KEEP = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a stream, or the folders to publish: a path with {step} in its last part, where * "
        "stands for any text",
    )
    add("target", metavar="TARGET", help="the stream to publish to, or a path with {step}")
    add(
        "--marker",
        metavar="NAME",
        help="the file that says that a folder is complete; when receiving, it is made empty",
    )
    add(
        "--framework",
        choices=["prime-rl"],
        help="refuse a release of it that the relay does not work with, and use its marker",
    )
    add("--poll", type=float, default=0.2, metavar="SECONDS", help="between looks (default: 0.2)")
    add("--json", action="store_true", help="print each step's metrics as a line of JSON")
    add("--wandb", metavar="PROJECT", help="log them to W&B, in any shared run $WANDB_RUN_ID")
    add = parser.add_argument_group("when publishing").add_argument
    add("--key", metavar="FILE", help="sign with this key")
    add("--base", metavar="MODEL", help="start from a model that workers have, and upload none")
    add("--dtype", choices=["bfloat16", "float16"], help="cast F32 weights to this")
    add("--state", metavar="DIR", help="keep the mirror here (default: in memory)")
    add("--gc", action="store_true", help="delete what the stream does not keep")
    receiving = parser.add_argument_group("when receiving")
    add_reader_flags(receiving)
    receiving.add_argument("--keep", type=int, metavar="N", help=f"steps kept (default: {_KEEP})")


def run(args: argparse.Namespace) -> int:
    sends = STEP in args.source
    if sends == (STEP in args.target):
        raise InvalidArgumentError(f"exactly one of SOURCE and TARGET must have {STEP} in it")
    for flag in _RECEIVING_FLAGS if sends else _SENDING_FLAGS:
        if (given := getattr(args, flag)) is not None and given is not False:
            role = "receiving" if sends else "publishing"
            raise InvalidArgumentError(f"--{flag.replace('_', '-')} is only for {role}")
    if not 0 < args.poll < 86400:
        raise InvalidArgumentError("--poll must be positive, and less than a day")
    if args.framework is not None:
        prime_rl.check_installed()
        args.marker = args.marker or prime_rl.MARKER
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = WandbLog(args.wandb, "pulse-send" if sends else "pulse-receive") if args.wandb else None
    try:
        (_send if sends else _receive)(args, partial(_report, args.json, log))
    except KeyboardInterrupt:
        return 0
    finally:
        if log is not None:
            log.close()


def _send(args: argparse.Namespace, report: Callable[..., None]) -> NoReturn:
    if args.marker is None:
        raise InvalidArgumentError("give --marker, the file that is written after the weights")
    folders = StepFolders(args.source, args.marker)
    options = {"key": args.key, "base": args.base, "state": args.state}
    with Publisher(args.target, collect_garbage=args.gc, **options) as publisher:
        sender = FolderSender(folders, args.target, publisher, args.dtype)

        def look() -> None:
            if sent := sender.advance():
                info, seconds = sent
                # The trainer goes on as soon as it has saved the folder.
                report(info, held_seconds=0.0, publish_seconds=seconds)

        def should_retry(error: PulseError) -> bool:
            is_of_a_folder = isinstance(error, NotFoundError | UnloadableError)
            return is_of_a_folder or may_pass(error, has_worked=False)

        _repeat(args, look, should_retry)


def _receive(args: argparse.Namespace, report: Callable[..., None]) -> NoReturn:
    folders = StepFolders(args.target, args.marker)
    open_puller = partial(Puller, args.source, **reader_keywords(args))
    keep, has_worked = _KEEP if args.keep is None else args.keep, False
    with closing(FolderReceiver(folders, keep, open_puller)) as receiver:

        def look() -> None:
            nonlocal has_worked
            if got := receiver.advance():
                has_worked = True
                report(got, downloaded_bytes=got.downloaded_bytes, lag_seconds=got.lag_seconds)

        _repeat(args, look, lambda error: follower_retries(error, has_worked))


def _repeat(
    args: argparse.Namespace, look: Callable[[], None], should_retry: Callable[[PulseError], bool]
) -> NoReturn:
    def is_awaited(error: PulseError) -> bool:
        return isinstance(error, NotFoundError)

    Retries(args.poll, should_retry, time.sleep, is_awaited=is_awaited).for_ever(look)


def _report(as_json: bool, log: WandbLog | None, info: VersionInfo, **figures: float) -> None:
    figures |= {"version": info.version, "bytes": info.bytes, "share_changed": info.share_changed}
    row = {"step": info.step} | {f"pulse/{name}": value for name, value in figures.items()}
    if log is not None:
        log.add(row)
    plain = f"version {info.version}, step {info.step}, {info.bytes} bytes"
    print(json.dumps(row | {"time": time.time()}) if as_json else plain, flush=True)
