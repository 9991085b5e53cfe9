"""`pulse-rl workers`: the trainer's record of each worker, and the way back for a suspended one."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_rl._errors import InvalidArgumentError, NotFoundError
from pulse_rl._rl.pooling import MOST_POINTS
from pulse_rl._rl.roles.events import printable, short_key
from pulse_rl._rl.votes import MOST_RIVAL_POINTS

if TYPE_CHECKING:
    from pulse_rl._rl.roles.training.standings import Standing

DESCRIPTION = "Show which workers the trainer has suspended and why, or restore them."
EXAMPLES = {
    "List the workers, on the trainer's machine": "pulse-rl workers run.toml",
    "Let one back in": "pulse-rl workers run.toml --restore 47881662",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the run's TOML file")
    add("--restore", nargs="+", default=[], metavar="KEY", help="the start of each key, or all")
    add("--json", action="store_true", help="print each worker as a line of JSON")


def run(args: argparse.Namespace) -> int:
    from pulse_rl._rl.roles.config import load_config, matching_key
    from pulse_rl._rl.roles.training import standings

    config = load_config(args.file)
    folder = config.trainer_state
    if not folder.is_dir():
        raise NotFoundError(f"there is no {folder}; run this where the trainer has run")
    known = standings.read_standings(folder)
    files = {
        key: file for file in config.key_files("workers") for key in config.keys_in("workers", file)
    }
    workers = {key: known.get(key, standings.Standing()) for key in sorted({*known, *files})}
    if args.restore == ["all"]:
        chosen = [key for key, standing in workers.items() if standing.suspended]
    else:
        chosen = [matching_key(start, workers) for start in args.restore]
    if chosen:
        _check_suspended(chosen, workers)
        standings.request_restore(folder, chosen)
    restored = standings.requested_restores(folder)
    for key, standing in workers.items():
        status = "active" if key in files else "removed"
        if standing.suspended:
            status = "restoring" if key in restored else "suspended"
        print((_as_json if args.json else _describe)(key, files.get(key), status, standing))
    if not workers:
        print("the run has no workers", file=sys.stderr)
    return 0


def _check_suspended(keys: Sequence[str], workers: Mapping[str, "Standing"]) -> None:
    for key in keys:
        if not workers[key].suspended:
            raise InvalidArgumentError(f"worker {short_key(key)} is not suspended")


def _as_json(key: str, file: Path | None, status: str, standing: "Standing") -> str:
    return json.dumps(
        {
            "worker": key,
            "file": file and str(file),
            "status": status,
            "why": standing.suspended,
            "uploads": standing.uploads,
            "failures": [asdict(failure) for failure in standing.failures],
            "points": standing.evidence.points,
            "rivals": standing.tally.by_rival(),
        }
    )


def _describe(key: str, file: Path | None, status: str, standing: "Standing") -> str:
    name = f"{short_key(key)} ({file.name})" if file else short_key(key)
    lines = [f"{name}: {status}, after {standing.uploads} uploads"]
    if standing.suspended:
        lines.append(f"  suspended because {standing.suspended}")
    for check, points in standing.evidence.points.items():
        if points:
            lines.append(f"  pooled {check} errors: {points} points; {MOST_POINTS} suspend it")
    for rival, points in standing.tally.by_rival().items():
        if points:
            lines.append(f"  votes for {rival}: {points} points; {MOST_RIVAL_POINTS} suspend it")
    lines += [f"  window {f.window}: {f.reason}: {f.detail}" for f in standing.failures]
    return "\n".join(map(printable, lines))
