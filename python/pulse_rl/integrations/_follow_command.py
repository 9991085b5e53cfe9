"""`pulse-rl follow`: keeps a vLLM or SGLang server at a stream's newest version."""

import argparse
import dataclasses
import json
import logging
import math
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import get_args

from pulse_rl import _core
from pulse_rl._errors import CancelledError, InvalidArgumentError
from pulse_rl._options import Selector, selector
from pulse_rl._records import VersionInfo
from pulse_rl.integrations._follower import Follower
from pulse_rl.integrations._reader_flags import add_reader_flags, reader_keywords
from pulse_rl.integrations._servers import InFlight

DESCRIPTION = "Keep a vLLM or SGLang server at a stream's newest version."
EXAMPLES = {
    "Patch the weights of a server that has the plugin": (
        "pulse-rl follow s3://runs/math http://127.0.0.1:8000 --trust trainer.key.pub"
    ),
    "Have an unmodified server reload each version": (
        "pulse-rl follow s3://runs/math http://127.0.0.1:8000 --folder /dev/shm/policy"
    ),
    "Serve a stream of LoRA adapters, under the name policy": (
        "pulse-rl follow s3://runs/math http://127.0.0.1:8000 --adapter policy"
    ),
    "Load version 12, and exit": (
        "pulse-rl follow s3://runs/math http://127.0.0.1:8000 --version 12 --once"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The server's API key is read from PULSE_SERVER_API_KEY, and SGLang's admin key from "
        "SGLANG_ADMIN_API_KEY."
    )
    add = parser.add_argument
    add("stream", metavar="STREAM", help="a folder, s3://bucket/prefix or an http(s) address")
    add("server", metavar="SERVER", help="the server's address, such as http://127.0.0.1:8000")
    add(
        "--folder",
        metavar="DIR",
        help="pull here, for an unmodified server to reload; without it or --adapter, the server "
        "must have PULSE's plugin",
    )
    add("--server-folder", metavar="DIR", help="that folder's path as the server sees it")
    add(
        "--server-model",
        metavar="CHECKPOINT",
        help="a copy of what the server started on, if that is not on this machine",
    )
    add("--adapter", metavar="NAME", help="serve the stream's LoRA adapter under this name")
    add("--mirror", metavar="DIR", help="where the plugin keeps its copy (default: memory)")
    add("--version", type=int, metavar="N", help="serve this version, and no newer")
    add("--step", type=int, metavar="N", help="serve the version of this training step")
    add("--pin", metavar="NAME", help="serve the version that has this pin, even if it moves")
    add("--once", action="store_true", help="exit when the server is serving the version")
    add("--timeout", type=float, metavar="SECONDS", help="with --once, the longest wait for it")
    add_reader_flags(parser)
    add(
        "--in-flight",
        choices=get_args(InFlight),
        default="keep",
        help="what a pause does to running requests (default: keep)",
    )
    add("--ready-file", type=Path, metavar="FILE", help="exists only while a version is served")
    add("--status-file", metavar="FILE", help="keep JSON for a readiness probe in this file")
    add("--skip-non-finite", action="store_true", help="pass over NaN or infinite weights")
    add(
        "--fallback",
        action="append",
        default=[],
        metavar="STREAM",
        help="another replica, to read if the first fails; repeatable",
    )
    add("--report-to", metavar="PLACE", help="report to `pulse status` in this folder or bucket")
    add("--name", metavar="NAME", help="the name in reports and metrics (default: from the host's)")
    add(
        "--metrics",
        metavar="TARGET",
        help="export Prometheus metrics on HOST:PORT, or to FILE.prom",
    )
    add("--poll", type=float, default=0.5, metavar="SECONDS", help="between looks (default: 0.5)")
    add(
        "--request-timeout",
        type=float,
        default=1800.0,
        metavar="SECONDS",
        help="the longest that the server may take over a reload (default: 1800)",
    )
    add(
        "--threads",
        type=int,
        default=0,
        metavar="N",
        help="for decoding (default: one a core, up to 16)",
    )
    add("--json", action="store_true", help="print each version as a line of JSON")


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        _follow(args)
    except (KeyboardInterrupt, CancelledError):
        return 1 if args.once else 0
    return 0


def _follow(args: argparse.Namespace) -> None:
    wanted = selector(args.version, args.step, args.pin)
    if args.timeout is not None and not args.once:
        raise InvalidArgumentError("--timeout needs --once")
    if args.ready_file is not None and not args.ready_file.parent.is_dir():
        raise InvalidArgumentError(f"--ready-file: there is no folder {args.ready_file.parent}")

    def announce(info: VersionInfo | None) -> None:
        _mark_ready(args.ready_file, info)
        if info is not None:
            plain = f"version {info.version}, step {info.step}, digest {info.digest}"
            facts = dataclasses.asdict(info) | {"load": follower.last_load}
            print(json.dumps(facts) if args.json else plain, flush=True)

    follower = Follower(
        [args.stream, *args.fallback],
        args.server,
        folder=args.folder,
        server_folder=args.server_folder,
        server_model=args.server_model,
        adapter=args.adapter,
        mirror=args.mirror,
        **reader_keywords(args),
        in_flight=args.in_flight,
        api_key=os.environ.get("PULSE_SERVER_API_KEY", "").strip(),
        admin_key=os.environ.get("SGLANG_ADMIN_API_KEY", "").strip(),
        on_change=announce,
        status_file=args.status_file,
        skip_non_finite=args.skip_non_finite,
        report_to=args.report_to,
        name=args.name,
        metrics=args.metrics,
        poll=args.poll,
        request_timeout=args.request_timeout,
        threads=args.threads,
    )
    announce(None)
    with follower:
        _work_until_signalled(follower, wanted, args)


def _work_until_signalled(follower: Follower, wanted: Selector, args: argparse.Namespace) -> None:
    """A signal lets an update under way end, so that the server is not left paused."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        work: Future[VersionInfo | None]
        if args.once:
            patience = _core.store_patience() if args.timeout is None else math.inf
            work = pool.submit(lambda: follower._sync(wanted, args.timeout, patience))
        else:
            work = pool.submit(
                lambda: follower.run(version=args.version, step=args.step, pin=args.pin)
            )
        try:
            work.result()
        except KeyboardInterrupt:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)  # A second one does not wait.
            follower.close()
            work.result()
        finally:
            if not args.once:
                _mark_ready(args.ready_file, None)


def _mark_ready(file: Path | None, info: VersionInfo | None) -> None:
    if file is None:
        return
    if info is None:
        file.unlink(missing_ok=True)
    else:
        _core.replace_file(file, f"{info.version}\n".encode())
