"""Counts the tokens until a worker is suspended, for cheats that single rollouts hardly show.

Each upload is one group of 4 responses of 256 tokens. The tolerances are the defaults, or those
that `pulse-rl calibrate` fits to honest rollouts on other prompts. It takes about 13 core-minutes.
"""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import pulse_rl
from benchmarks.common.folders import scratch_folder
from benchmarks.common.report import Figure, Raw, Result, Table, new_parser, positive, report
from benchmarks.common.training import MODEL
from pulse_rl._rl.calibration import fit_tolerances
from pulse_rl._rl.proof import Errors, drift_of, find_rejections
from pulse_rl._rl.roles.settings import SuspensionSettings
from pulse_rl._rl.roles.training.standings import Standings
from pulse_rl._rl.roles.verdicts import GroupRewards, Verdict
from pulse_rl._rl.tolerances import MEASURES, Tolerances

from .assignments import Sentences
from .passes import Assignment, NearTies, Setup
from .trials import Trial, rescored, trial

GROUP_SIZE, TOKENS = 4, 256
STALE_STEPS = 1, 4, 16


def groups_of(one: Trial) -> list[list[Errors]]:
    errors = one.errors()
    return [errors[first : first + GROUP_SIZE] for first in range(0, len(errors), GROUP_SIZE)]


def cheats(assignment: Assignment, stream: Path) -> Iterator[Trial]:
    model, right = assignment.model, Setup(assignment.model)
    for name, worker in {
        "Every tie within 0.25 nats": NearTies(model, within=0.25, most=TOKENS),
        "One tie within 1 nat in each response": NearTies(model, within=1.0, most=1),
    }.items():
        yield rescored(f"{name}, rescored", trial("", assignment, worker, right))
    coarse = trial("8-bit weights", assignment, replace(right, bits=8), right)
    yield coarse
    yield rescored("8-bit weights, rescored", coarse)
    for step in (0, *STALE_STEPS):
        folder = assignment.keep / f"step-{step}"
        pulse_rl.pull(stream, folder, step=step)
        if step:
            label = f"Weights {step} step{'s' * (step > 1)} stale"
            yield trial(label, assignment, right, Setup(str(folder)))
        elif not assignment.is_the_model(str(folder)):
            sys.exit(f"step 0 of {stream} is not {model}")


def tokens_until_suspended(one: Trial, limits: Tolerances) -> int | None:
    """Through the trainer's own record of a worker, which counts rejections and pools errors."""
    with scratch_folder() as folder:
        standings = Standings(folder, SuspensionSettings(), limits, temperature=1)
    for window, group in enumerate(groups_of(one)):
        failed = is_rejected(group, limits)
        accepted = () if failed else (GroupRewards(0, (), (), drift=drift_of(group)),)
        verdict = Verdict("", window, "worker", 0, "", 0, 0, 0, groups=accepted)
        standings.count(verdict, failed, oldest_open=window)
        if standings.suspended():
            return (window + 1) * GROUP_SIZE * TOKENS
    return None


def is_rejected(group: list[Errors], limits: Tolerances) -> bool:
    return any(any(find_rejections(errors, limits, 1)) for errors in group)


def high_blocks(one: Trial, limits: Tolerances) -> int:
    return sum(
        any(drift_of(group).root_mean_square(c) > limits.at(1, c, "pooled") for c in MEASURES)
        for group in groups_of(one)
    )


def row(one: Trial, limits: Tolerances) -> list[object]:
    rejected = sum(is_rejected(group, limits) for group in groups_of(one))
    tokens = tokens_until_suspended(one, limits)
    return [rejected, high_blocks(one, limits), f"{tokens:,}" if tokens else "Not suspended"]


def measure(args: argparse.Namespace) -> Iterator[Result]:
    task, right = Sentences(TOKENS), Setup(args.model)
    with nullcontext(args.keep) if args.keep else scratch_folder() as keep:
        keep.mkdir(parents=True, exist_ok=True)
        tested, other = (
            Assignment(args.model, task, problems[: args.groups], GROUP_SIZE, keep, endless=True)
            for problems in (task.train, task.validation)
        )
        fitted = fit_tolerances([groups_of(trial("", other, right, right))], temperature=1)
        yield Raw("fitted", asdict(fitted))
        honest = trial("Honest", tested, right, right)
        trials = [honest, *cheats(tested, args.stream)]
        mixed = trial("Honest, FP32 validator", tested, right, Setup(args.model, "fp32"))
    errors = {
        one.label: {
            check: [round(drift_of(g).root_mean_square(check), 4) for g in groups_of(one)]
            for check in MEASURES
        }
        for one in (*trials, mixed)
    }
    yield Raw("root mean square of each block", errors)
    columns = ["Worker", "Uploads rejected", "High blocks", "Tokens until suspended"]
    for name, limits, shown in (
        ("default", Tolerances(), [honest, mixed, *trials[1:]]),
        ("calibrated", fitted, trials),
    ):
        rows = [[one.label, *row(one, limits)] for one in shown]
        yield Table(f"{name} tolerances", columns, rows)
        high = high_blocks(honest, limits) / args.groups
        yield Figure(f"{name}: share of honest blocks that are high", high, "", at_most=0.1)


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default=MODEL)
    add("--stream", type=Path, required=True, help="16 or more steps of `pulse-rl train --publish`")
    add("--groups", type=positive, default=16, choices=range(10, 33), metavar="N", help="10 to 32")
    add("--keep", type=Path, help="a folder in which forward passes are kept and reused")
    args = parser.parse_args()
    logging.getLogger("pulse_rl").setLevel(logging.ERROR)  # The table has the suspensions.
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
