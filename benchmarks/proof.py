"""Measures which rollouts a validator accepts, on a pretrained model, and what the proof costs.

    python benchmarks/proof.py [--stream STREAM] [--keep DIR] [--calibrate]

STREAM holds 32 or more steps of `pulse-rl train --publish`, for the stale weights. `--calibrate`
takes other prompts and draws, and prints the tolerances that their honest rollouts need. A share
is a multiple of the tolerance: a rollout passes if none of its shares is over 1. The exit status
is 1 if a target is missed.
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import proof_trials as trials
from figures import Figure, report
from proof_passes import Lab, Openings, Setup
from proof_peers import paper_sketch, toploc
from proof_trials import Trial

import pulse_rl
from pulse_rl._rl.proof import Errors, Tolerances, check_text, judge, make_proof
from pulse_rl._rl.replay import Values
from pulse_rl._rl.tasks.arithmetic import Arithmetic

GROUP_SIZE = 16
STALE_STEPS = 1, 8, 32
CHECKS = Errors._fields
LIMITS = Tolerances()
# For a run whose workers and validators all compute in FP32.
STRICT = Tolerances(**{name: value / 100 for name, value in vars(LIMITS).items()})


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def failures(
    trial: Trial, length: int | None = None, limits: Tolerances = LIMITS
) -> list[set[str]]:
    """Every check that each rollout fails, where check_group would name the first."""
    return [{one.check for one in judge(errors, limits, 1)} for errors in trial.errors(length)]


def accepted(trial: Trial, length: int | None = None, limits: Tolerances = LIMITS) -> int:
    return failures(trial, length, limits).count(set())


def runs(errors: Values) -> tuple[Values, Values]:
    """The summed error and the length of every run of tokens."""
    totals = np.concatenate([[0], errors.cumsum()])
    starts, ends = np.triu_indices(len(totals), 1)
    return totals[ends] - totals[starts], (ends - starts).astype(np.float64)


def share(errors: Errors, check: str) -> float:
    own = getattr(errors, check)
    sums, lengths = runs(own)
    drift, burst = getattr(LIMITS, f"{check}_drift"), getattr(LIMITS, f"{check}_burst")
    return float((sums / (drift * lengths + burst * (1 + math.log(len(own))))).max())


def acceptance(title: str, conditions: Sequence[Trial]) -> None:
    lab = conditions[0].lab
    sampler = lab.sampler(Setup(lab.model))

    def row(trial: Trial) -> list[object]:
        # Else a cheat would be turned away for its form, which says nothing of the proof.
        malformed = sum(check_text(sampler, claim) is not None for claim in trial.claims())
        failed = failures(trial)
        shares = [max(share(errors, check) for check in CHECKS) for errors in trial.errors()]
        return [
            trial.label + (f" ({malformed} malformed)" if malformed else ""),
            accepted(trial),
            sum(
                not own and one.draws.any() for own, one in zip(failed, trial.errors(), strict=True)
            ),
            *(sum(check in own for own in failed) for check in CHECKS),
            f"{min(shares):.2f} to {max(shares):.2f}",
        ]

    caught = (f"Fail `{check}`" for check in CHECKS)
    header = ["Condition", "Accepted", "With an undrawn token", *caught, "Share"]
    table(f"{title}: of {len(conditions[0].rollouts)} rollouts", header, map(row, conditions))


def by_length(conditions: Sequence[Trial]) -> None:
    longest = conditions[0].lab.task.max_new_tokens
    lengths = [length for length in (1, 3, 8, 16, 32, 64) if length < longest] + [longest]
    rows = [[t.label, *(accepted(t, n) for n in lengths)] for t in conditions if t.throughout]
    table("Accepted, by the longest response", ["Condition", *map(str, lengths)], rows)


def peers(honest: Sequence[Trial], false: Sequence[Trial]) -> None:
    """Each design's proof alone, on the same hidden states."""

    def ours(trial: Trial) -> Values:
        return np.array([[share(errors, "proof")] for errors in trial.errors()])

    def peer(design: Callable[..., Values], trial: Trial) -> Values:
        random = np.random.default_rng(0)
        pairs = zip(trial.rollouts, trial.replays, strict=True)
        return np.array([design(rollout.hidden, one.hidden, random) for rollout, one in pairs])

    designs: dict[str, Callable[[Trial], Values]] = {
        "The paper's": partial(peer, paper_sketch),
        "TOPLOC": partial(peer, toploc),
        "TOPLOC, 8 bytes a token": partial(peer, partial(toploc, per_token=4)),
        "PULSE": ours,
    }
    columns = []
    for design in designs.values():
        good, bad = [design(trial) for trial in honest], [design(trial) for trial in false]
        tightest = np.max(
            [np.quantile(one, 0.995, axis=0, method="higher") for one in good], axis=0
        )
        passed = [
            [int((one <= limit).all(1).sum()) for limit in (1, tightest)] for one in good + bad
        ]
        rows = [np.min(passed[: len(good)], axis=0), *passed[len(good) :]]
        columns.append([f"{own} / {tight}" for own, tight in rows])
    labels = ["Honest, the worst condition", *(trial.label for trial in false)]
    table(
        "Accepted by the proof alone: at its own limits / at limits fitted to the honest rollouts",
        ["Condition", *designs],
        zip(labels, *columns, strict=True),
    )


def long_rollouts(trial: Trial) -> Figure:
    errors = np.array(trial.errors())  # [rollouts, checks, tokens]
    pieces = np.array_split(errors, 4, axis=2)
    rows = [
        [
            f"`{check}`",
            *(f"{piece[:, i].mean():.4f}" for piece in pieces),
            f"{max(share(one, check) for one in trial.errors()):.2f}",
        ]
        for i, check in enumerate(CHECKS)
    ]
    title = f"{trial.label}: mean error in each quarter of {errors.shape[2]} tokens"
    table(title, ["Check", "1st", "2nd", "3rd", "4th", "Largest share"], rows)
    return target("long", trial)


def overhead(name: str, lab: Lab, rounds: int = 3) -> Figure:
    """CPU time. The model's calls are the same on both sides, so their noise is left out."""
    sampler = lab.sampler(Setup(lab.model))
    problems = lab.problems[: sampler.settings.sampling_batch // lab.group_size]
    seeds = [lab.seed(group) for group in range(len(problems))]

    def run(keep_hidden: bool) -> tuple[float, float, float]:
        """The times of sampling, of its part outside the model, and of making the proofs."""
        marks: list[float] = []

        def mark(*_: object) -> None:
            marks.append(time.process_time())

        model = sampler.model
        with model.register_forward_pre_hook(mark), model.register_forward_hook(mark):
            mark()
            groups = sampler.sample(problems, seeds, keep_hidden)
            mark()
        for rollout in (rollout for group in groups for rollout in group.rollouts):
            if rollout.hidden is not None:
                make_proof(rollout.hidden, rollout.tokens, seeds[0])
        proving = time.process_time() - marks[-1]
        return marks[-1] - marks[0], float(np.diff(marks)[::2].sum()), proving

    times = np.array([[run(False), run(True)] for _ in range(rounds)]).min(0)
    (whole, outside, _), (_, outside_keeping, proving) = times
    keeping = max(outside_keeping - outside, 0)
    added = keeping + proving
    detail = f"({keeping * 1e3:.1f} ms keeping + {proving * 1e3:.1f} ms) / {whole * 1e3:.0f} ms"
    return Figure(f"{name}: proofs add to generation", 100 * added / whole, "%", 5, detail)


def target(name: str, trial: Trial) -> Figure:
    count, good = len(trial.rollouts), trial.target == "accept"
    detail, value = f"{accepted(trial)} of {count} accepted", 100 * accepted(trial) / count
    return Figure(f"{name}: {trial.label}", value, "%", 99.5 if good else 0, detail, at_least=good)


def calibrate(conditions: Sequence[Trial]) -> None:
    rows = []
    for check in CHECKS:
        errors = [[getattr(one, check) for one in trial.errors()] for trial in conditions]
        mean = max(np.concatenate(own).mean() for own in errors)
        drift = getattr(LIMITS, f"{check}_drift")
        burst = max(
            (sums - drift * lengths).max() / (1 + math.log(len(one)))
            for own in errors
            for one in own
            for sums, lengths in [runs(one)]
        )
        rows.append([f"`{check}`", f"{mean:.4f}", drift, f"{max(burst, 0):.3f}"])
    table("What honest rollouts need", ["Check", "Mean error", "At a drift of", "A burst of"], rows)


def stale_trials(lab: Lab, stream: str | None) -> Iterator[Trial]:
    if stream is None:
        return
    folders = {}
    for step in (0, *STALE_STEPS):
        digest = next(one.digest for one in pulse_rl.log(stream) if one.step == step)
        folders[step] = str(lab.keep / digest)
        if not Path(folders[step]).exists():
            pulse_rl.pull(stream, folders[step], step=step)
    first = folders.pop(0)
    yield from trials.stale(lab, lab.model if lab.is_the_model(first) else first, folders)


def measure_all(args: argparse.Namespace, labs: dict[str, Lab]) -> list[Figure]:
    figures = []
    for name, lab in labs.items():
        honest = list(trials.honest(lab))
        guesses, edits = list(trials.false_proofs(lab)), list(trials.edits(lab))
        weights = list(trials.other_weights(lab, args.other_model))
        stale = list(stale_trials(lab, args.stream))
        conditions = [*honest, *guesses, *edits, *weights, trials.other_draws(lab), *stale]
        acceptance(name, conditions)
        in_fp32 = [trial for trial in honest if trial.label.startswith("Both FP32")] + stale
        rows = [[trial.label, accepted(trial, limits=STRICT)] for trial in in_fp32]
        table("At a hundredth of the tolerances", ["Condition", "Accepted"], rows)
        if isinstance(lab.task, Openings):
            by_length(conditions)
        peers(honest, [*trials.false_states(lab), edits[1], *weights[::2], *stale[-1:]])
        figures += [target(name, trial) for trial in conditions if trial.target is not None]
        figures.append(overhead(name, lab))
        if isinstance(lab.task, Openings):
            long = Lab(lab.model, Openings(args.long), lab.problems[:2], 2, lab.keep, endless=True)
            figures.append(long_rollouts(next(trials.honest(long))))
    print()
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--other-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stream", help="the steps of a training run, from step 0 on")
    parser.add_argument("--only", choices=["text", "arithmetic"], help="one kind of prompt")
    parser.add_argument("--groups", type=int, default=32, help=f"prompts, of {GROUP_SIZE} rollouts")
    parser.add_argument("--tokens", type=int, default=16, help="in a response of text")
    parser.add_argument("--long", type=int, default=1024, help="tokens in a long response")
    parser.add_argument("--keep", type=Path, help="a folder in which passes are kept and reused")
    parser.add_argument("--calibrate", action="store_true", help="only find the tolerances")
    args = parser.parse_args()
    if args.stream is not None:
        steps = {version.step for version in pulse_rl.log(args.stream)}
        if missing := sorted({0, *STALE_STEPS} - steps):
            parser.error(f"{args.stream} has no step {missing[0]}")
    with tempfile.TemporaryDirectory() as temporary:
        keep = args.keep or Path(temporary)
        keep.mkdir(parents=True, exist_ok=True)
        labs = {}
        for name, task in {"text": Openings(args.tokens), "arithmetic": Arithmetic()}.items():
            problems = task.validation if args.calibrate else task.train
            if len(problems) < args.groups:
                parser.error(f"--groups is {args.groups}, but {name} has {len(problems)} prompts")
            if args.only in (None, name):
                labs[name] = Lab(args.model, task, problems[: args.groups], GROUP_SIZE, keep)
        if not args.calibrate:
            return report(measure_all(args, labs))
        calibrate([one for lab in labs.values() for one in trials.honest(lab, every_kind=False)])
        return 0


if __name__ == "__main__":
    sys.exit(main())
