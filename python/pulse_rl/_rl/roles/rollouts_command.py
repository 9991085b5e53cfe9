"""`pulse-rl rollouts`: prints what workers uploaded, with the validators' rewards and verdicts."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from pulse_rl._rl.roles.events import printable, short_key

DESCRIPTION = "Print a run's rollouts, with their rewards and verdicts."
EXAMPLES = {
    "The newest window that has a verdict": "pulse-rl rollouts run.toml",
    "What one worker had rejected": "pulse-rl rollouts run.toml --all --worker 47881662 --rejected",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, windows = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("file", type=Path, metavar="FILE", help="the run's TOML file")
    windows("--window", type=int, metavar="N", help="this one (default: the newest with a verdict)")
    windows("--all", action="store_true", help="every window that is still in the bucket")
    add("--worker", metavar="KEY", help="only this worker's; the start of its key is enough")
    add("--rejected", action="store_true", help="only the groups that a validator rejected")
    add("--json", action="store_true", help="print each group as a line of JSON")


def run(args: argparse.Namespace) -> int:
    from pulse_rl._rl.roles.config import load_config
    from pulse_rl._rl.roles.rollout_reader import RolloutReader

    reader = RolloutReader(load_config(args.file), args.worker)
    shown = 0
    try:
        for window in reader.windows if args.all else [reader.window(args.window)]:
            for group in reader.groups(window):
                if not args.rejected or not all(one["accepted"] for one in group["verdicts"]):
                    print(json.dumps(group) if args.json else _describe(group), flush=True)
                    shown += 1
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    if not shown:
        print("there are no such rollouts", file=sys.stderr)
    return 0


def _describe(group: dict[str, Any]) -> str:
    place = f"window {group['window']}, worker {short_key(group['worker'])}"
    if group["group"] is None:
        lines = [f"{place}: the upload cannot be read: {group['error']}"]
    else:
        lines = [f"{place}, group {group['group']}: {group['prompt']!r}"]
    for verdict in group["verdicts"]:
        outcome = "accepted" if verdict["accepted"] else "rejected"
        why = f" ({verdict['reason']}: {verdict['detail']})" if verdict["reason"] else ""
        lines.append(f"  {outcome} by validator {short_key(verdict['validator'])}{why}")
    if not group["verdicts"]:
        lines.append("  no verdict yet")
    for rollout in group["rollouts"]:
        reward = "-" if rollout["reward"] is None else f"{rollout['reward']:.3f}"
        mark = "correct" if rollout["correct"] else ""
        error = f" (the reward failed: {rollout['error']})" if rollout["error"] else ""
        lines.append(f"  {reward:>7} {mark:<7} {rollout['text']!r}{error}")
    return "\n".join(map(printable, lines))
