"""Compares ways to keep sites together, by what real GRPO gains and by the bytes at the store.

A method is a name and any options, as in unbiased,floor=16,sync_every=16. The names are LoCo's
modes, `lone` for one site alone, `absent` or `late` for the default with a random site absent or a
round late in each round, and `top-k`. With no model, it pretrains a small one. Runs are kept in
--keep, and are not run again: empty it after changing LoCo.
"""

import argparse
import hashlib
import json
import logging
import random
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common.folders import WORK
from benchmarks.common.report import Figure, Raw, Result, new_parser, positive, report

from .grpo import SYNC_EVERY, Trainer, Training
from .sites import Run, train_sites
from .sparse_loco import train_top_k

DEFAULT = "unbiased"
METHODS = [
    DEFAULT,
    "lone",
    "absent",
    "absent,mode=dense",
    "late",
    "unbiased,overlap=2",
    "unbiased,floor=20",
    "unbiased,floor=56",
    "unbiased,floor=22,sync_every=16,outer_lr=0.8,outer_momentum=0.97",
    "tuned",
    "paper",
    "top-k,outer_lr=10",
]


@dataclass(frozen=True)
class Experiment:
    training: Training
    sites: int
    steps: int
    publishes: bool


@dataclass
class Summary:
    """Of one method, over the seeds. Bytes are against FP32 weights every SYNC_EVERY steps."""

    share: float  # Of dense's gain, in percent.
    by_seed: list[float]
    up: float
    down: float


def train(experiment: Experiment, method: str, seed: int) -> Run:
    name, *pairs = method.split(",")
    options: dict[str, Any] = {"sync_every": SYNC_EVERY}
    for key, value in (pair.split("=") for pair in pairs):
        options[key] = value if key == "mode" else json.loads(value)
    trainers = [Trainer(experiment.training, seed, site) for site in range(experiment.sites)]
    if name == "top-k":
        return train_top_k(trainers, experiment.steps, **options)
    if name in ("absent", "late"):
        return train_sites(trainers, experiment.steps, options, random.Random(seed), name == "late")
    options["mode"] = name
    return train_sites(trainers, experiment.steps, options, publishes=experiment.publishes)


def train_once(experiment: Experiment, method: str, seed: int, keep: Path) -> Run:
    if method == "lone":
        experiment, method = replace(experiment, sites=1, publishes=False), "dense"
    name = hashlib.sha256(repr((experiment, method, seed)).encode()).hexdigest()[:16]
    if not (path := keep / f"{name}.json").exists():
        keep.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(train(experiment, method, seed))))
    return Run(**json.loads(path.read_text()))


def summarise(runs: list[Run], dense: list[Run], fp32_bytes: float) -> Summary:
    return Summary(
        100 * sum(run.gain for run in runs) / sum(run.gain for run in dense),
        [round(100 * run.gain / its.gain, 1) for run, its in zip(runs, dense, strict=True)],
        fp32_bytes / statistics.fmean(run.sent * (1 + run.anchor_share) for run in runs),
        fp32_bytes / max(statistics.fmean(run.received for run in runs), 1),
    )


def figures(method: str, sites: int, found: Summary) -> Iterator[Figure]:
    label, is_default = f"{method}, {sites} sites", method == DEFAULT
    yield Figure(
        f"{label}: share of dense's gain",
        found.share,
        "%",
        at_least=95 if is_default or method == "absent" else None,
        at_most=70 if method == "lone" and sites >= 4 else None,
        detail=f"by seed {found.by_seed}",
    )
    # With its short deadline, several sites may close a round from which one is absent.
    if method.partition(",")[0] not in ("lone", "absent", "late"):
        yield Figure(f"{label}: fewer bytes up", found.up, "x", at_least=40 if is_default else None)
        yield Figure(f"{label}: down", found.down, "x", at_least=30 if is_default else None)


def publishing_figures(label: str, runs: list[Run]) -> Iterator[Figure]:
    """Of the last round, since the outer momentum makes each round's step longer than the last."""
    changed = [round(100 * share, 1) for share in runs[0].changed]
    mean = statistics.fmean(100 * run.changed[-1] for run in runs)
    yield Figure(
        f"{label}: BF16 weights changed in a round", mean, "%", detail=f"by round {changed}"
    )
    smaller = statistics.fmean(2 * run.weights / run.patch_bytes[-1] for run in runs)
    yield Figure(f"{label}: patch, smaller than BF16", smaller, "x")


def plot(summaries: dict[int, dict[str, Summary]], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas  # Only this needs matplotlib.

    from benchmarks.common.plots import save_plot

    canvas = Canvas(figsize=(4.6 * len(summaries), 3.8), layout="constrained")
    panels = canvas.subplots(1, len(summaries), sharey=True, squeeze=False)[0]
    for panel, (sites, of_sites) in zip(panels, summaries.items(), strict=True):
        lines: dict[str, list[tuple[float, float]]] = {}
        for method, found in of_sites.items():
            name = method.partition(",")[0]
            if name not in ("lone", "absent", "late") and "overlap" not in method:
                name += ", longer rounds" if "sync_every" in method else ""
                lines.setdefault(name, []).append((found.up, found.share))
        for name, points in lines.items():
            style = "o-" if name == DEFAULT else "o"
            panel.plot(*zip(*sorted(points), strict=True), style, markersize=4, label=name)
        if "lone" in of_sites:
            panel.axhline(
                of_sites["lone"].share, color="grey", linestyle=":", label="one site alone"
            )
        panel.plot([150], [95], "k+", markersize=9, label="the aim")
        panel.set(title=f"{sites} sites", xscale="log", xlabel="times fewer bytes up than FP32")
        panel.xaxis.set_major_formatter("{x:g}")
    panels[0].set(ylabel="share of dense DiLoCo's gain, %")
    panels[0].legend(loc=(0.03, 0.1), fontsize=8)
    save_plot(canvas, path)


def _rounded(rewards: list[float]) -> str:
    """As text, which takes one line of the saved file."""
    return " ".join(f"{reward:.4f}" for reward in rewards)


def measure(args: argparse.Namespace) -> Iterator[Result]:
    training = Training(args.model, args.lr, args.prompts, args.rollouts)
    summaries: dict[int, dict[str, Summary]] = {}
    for sites in args.sites:
        experiment = Experiment(training, sites, args.steps, args.publish)
        dense = [train_once(experiment, "dense", seed, args.keep) for seed in args.seeds]
        yield Figure(f"dense, {sites} sites: first reward", dense[0].rewards[0], "")
        yield Figure(f"dense, {sites} sites: gain", statistics.fmean(r.gain for r in dense), "")
        yield Raw(f"dense, {sites} sites: rewards", [_rounded(run.rewards) for run in dense])
        if args.publish:
            yield from publishing_figures(f"dense, {sites} sites", dense)
        for method in args.methods:
            runs = [train_once(experiment, method, seed, args.keep) for seed in args.seeds]
            found = summarise(runs, dense, 4 * dense[0].weights * args.steps / SYNC_EVERY)
            summaries.setdefault(sites, {})[method] = found
            yield Raw(f"{method}, {sites} sites: rewards", [_rounded(run.rewards) for run in runs])
            yield from figures(method, sites, found)
            if runs[0].changed:
                yield from publishing_figures(f"{method}, {sites} sites", runs)
    if args.plot:
        plot(summaries, args.plot)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--model", help="a pretrained model's name or folder")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--sites", nargs="+", type=positive, default=[4, 8])
    parser.add_argument("--steps", type=positive, default=128, help="of each site")
    parser.add_argument("--lr", type=float, default=8e-5)
    parser.add_argument("--prompts", type=positive, default=4)
    parser.add_argument("--rollouts", type=positive, default=8)
    parser.add_argument("--publish", action="store_true", help="and measure each round's patch")
    parser.add_argument("--keep", type=Path, default=WORK / "loco-runs")
    parser.add_argument("--plot", type=Path, help="an SVG file for the frontier")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("pulse_rl").setLevel(logging.ERROR)
    return report(args, measure(args))


if __name__ == "__main__":
    sys.exit(main())
