"""Counts the tokens until a worker's votes for a rival model suspend it, and times the rivals.

Each worker sends groups of 4 responses of 256 tokens. It takes about 13 core-minutes, and first
trains for 100 steps unless --work holds that run.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from benchmarks.common.folders import WORK, scratch_folder
from benchmarks.common.report import Figure, Raw, Result, Table, median, new_parser, report
from benchmarks.common.training import MODEL, Recipe, Run, fastest_compute
from pulse_rl._rl.proof import Passed
from pulse_rl._rl.replay import replay
from pulse_rl._rl.rivals import ROUNDINGS, may_vote, vote
from pulse_rl._rl.roles.settings import ValidatorSettings, WindowSettings
from pulse_rl._rl.rounding import running_rounded
from pulse_rl._rl.tolerances import MEASURES
from pulse_rl._rl.votes import Tally, Vote

from .assignments import Sentences
from .passes import Assignment, Rounded, Setup
from .trials import Trial, rescored, trial

GROUPS, GROUP_SIZE, TOKENS = 16, 4, 256
STEP = 40  # Every worker's.
OLDEST = WindowSettings().open - 1  # In steps before the claimed version.
# A worker sends this many tokens for each vote on one rival.
TOKENS_FOR_A_VOTE = TOKENS * (len(ROUNDINGS) + 2) / ValidatorSettings().compare
RESAMPLES, MOST_VOTES = 101, 1000


def votes_of(claimed: Trial, rival: Setup) -> list[Vote]:
    again = replace(claimed, replays=claimed.assignment.replay(rival, claimed.rollouts))
    passes = map(Passed, (one.logprobs for one in claimed.replays), claimed.errors())
    pairs = zip(passes, again.errors(), strict=True)
    return [vote("rival", passed, errors) for passed, errors in pairs if may_vote(passed)]


def cases(assignment: Assignment, run: Run) -> Iterator[tuple[str, str, list[Vote]]]:
    def at(step: int) -> Setup:
        folder = assignment.keep / f"step-{step}"
        return Setup(str(folder if folder.is_dir() else run.pull(step, folder)))

    def fp32(setup: Setup) -> Setup:
        return replace(setup, compute="fp32")

    right = at(STEP)
    rows, blocks = (Rounded(right.model, per_scale=size) for size in (None, 32))
    honest, mixed = (trial("", assignment, right, one) for one in (right, fp32(right)))
    yield "Honest", "1 step back", votes_of(honest, at(STEP - 1))
    yield "Honest", f"{OLDEST} steps back", votes_of(honest, at(STEP - OLDEST))
    yield "Honest", "8-bit rows", votes_of(honest, rows)
    yield "Honest", "8-bit blocks", votes_of(honest, blocks)
    yield "Honest, FP32 validator", "1 step back", votes_of(mixed, fp32(at(STEP - 1)))
    yield "Honest, FP32 validator", "8-bit blocks", votes_of(mixed, fp32(blocks))
    coarse = trial("", assignment, blocks, right)
    yield "8-bit blocks", "8-bit blocks", votes_of(coarse, blocks)
    yield "8-bit blocks, rescored", "8-bit blocks", votes_of(rescored("", coarse), blocks)
    yield "8-bit blocks", "8-bit rows", votes_of(coarse, rows)
    for steps in (1, OLDEST, 32):
        back = min(steps, OLDEST)
        name, rival = f"{_steps(steps)} stale", at(STEP + steps - back)
        stale = trial("", assignment, right, at(STEP + steps))
        yield name, f"{_steps(back)} back", votes_of(stale, rival)
        yield f"{name}, rescored", f"{_steps(back)} back", votes_of(rescored("", stale), rival)
    stale = trial("", assignment, right, fp32(at(STEP + OLDEST)))
    votes = votes_of(stale, fp32(right))
    yield f"{OLDEST} steps stale, FP32 validator", f"{OLDEST} steps back", votes


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count > 1)}"


def votes_until_suspended(votes: Iterable[Vote]) -> float:
    tally = Tally()
    return next((n for n, one in enumerate(votes, 1) if tally.add({"": [one]}, 1)), float("inf"))


def row(votes: Sequence[Vote]) -> list[str]:
    sides = [[getattr(one, check) for one in votes] for check in MEASURES]
    chance = random.Random(0)
    counted = votes_until_suspended(votes)
    typical = statistics.median(
        votes_until_suspended(chance.choices(votes, k=MOST_VOTES)) for _ in range(RESAMPLES)
    )
    return [
        ", ".join(f"{own.count(1)}:{own.count(-1)}" for own in sides),
        str(counted) if counted <= len(votes) else "–",
        f"{round(typical * TOKENS_FOR_A_VOTE, -4):,.0f}" if typical <= MOST_VOTES else "–",
    ]


def costs(assignment: Assignment) -> Iterator[Result]:
    setup = Setup(str(assignment.keep / f"step-{STEP}"))
    responses = [one.tokens for one in assignment.sample(setup)[:GROUP_SIZE]]
    sampler = assignment.sampler(setup)
    prompt = sampler.prompt_tokens(assignment.problems[0])
    seconds: dict[str, list[float]] = {"plain": [], "rounded": []}
    for name in [*seconds] * 3:
        start = time.process_time()
        with running_rounded(sampler.model, 32) if name == "rounded" else nullcontext():
            list(replay(sampler.model, prompt, responses, 1))
        seconds[name].append(time.process_time() - start)
    yield from (median(f"{name} replay of a group", own) for name, own in seconds.items())


def measure(args: argparse.Namespace) -> Iterator[Result]:
    run, task = Run(Recipe(MODEL, 100, "master"), args.work, fastest_compute()), Sentences(TOKENS)
    with nullcontext(args.keep) if args.keep else scratch_folder() as keep:
        keep.mkdir(parents=True, exist_ok=True)
        assignment = Assignment(MODEL, task, task.train[:GROUPS], GROUP_SIZE, keep, endless=True)
        found = list(cases(assignment, run))
        signs = {
            f"{worker} against {rival}": {
                check: "".join("=+-"[getattr(one, check)] for one in votes) for check in MEASURES
            }
            for worker, rival, votes in found
        }
        yield Raw("each vote", signs)
        columns = ["Worker", "Rival", "Votes for and against", "Suspended at vote", "Tokens sent"]
        yield Table("votes", columns, [[*names, *row(votes)] for *names, votes in found])
        for name, most, least in (("Honest", 0, None), ("8-bit", None, 1)):
            own = [votes for worker, _, votes in found if worker.startswith(name)]
            suspended = sum(votes_until_suspended(votes) <= len(votes) for votes in own)
            yield Figure(f"{name} workers suspended", suspended, "", most, least)
        yield from costs(assignment)


def main() -> int:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--work", type=Path, default=WORK, help="a folder in which the training run is kept")
    add("--keep", type=Path, help="a folder in which forward passes are kept and reused")
    args = parser.parse_args()
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
