"""Reruns the paper's sparsity experiments with real GRPO, and prints docs/benchmarks.md's tables.

    python benchmarks/sparsity.py WORK [--plots FOLDER]

WORK keeps the runs, about 2 GB, so that a second call goes on from the last one finished.
"""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from sparsity_plots import draw_plots
from sparsity_runs import DISTANCES, Run, Study


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n")
    for row in (columns, ["---"] * len(columns), *rows):
        print("|", " | ".join(map(str, row)), "|")


def print_sparsity(study: Study) -> None:
    spans = [(1, 1), (2, 100), (101, 200), (201, 300), (301, 400)]
    rows = []
    for first, last in spans:
        weights = study.main.over("weight_sparsity", first, last)
        gradients = study.main.over("gradient_sparsity", first, last)
        dense = [1 - share for share in gradients if share < 1]
        shares = (f"{share:.2%}" for share in (fmean(weights), min(weights), fmean(dense)))
        rows.append([f"{first} to {last}", *shares, len(gradients) - len(dense)])
    columns = ["steps", "unchanged", "least", "gradient not zero", "steps with no gradient"]
    table("Over 400 steps", columns, rows)
    table(
        "Against k",
        ["run", *(f"k = {k}" for k in DISTANCES)],
        (
            [label, *(f"{study.mean(label, k, 'sparsity'):.2%}" for k in DISTANCES)]
            for label in study.pairs
        ),
    )
    sweeps: dict[str, Mapping[Any, float]] = {
        "learning rate": study.by_lr(),
        "reuse": study.by_reuse(),
        "weights": study.by_weights(),
    }
    for title, shares_by in sweeps.items():
        row = ["unchanged", *(f"{share:.2%}" for share in shares_by.values())]
        table(f"Against {title}", [title, *map(str, shares_by)], [row])


def print_weights(study: Study) -> None:
    found = study.main.first_weights()
    shares = (
        found["adam"]["share_above_critical"],
        found["frozen"]["BF16"],
        found["typical"]["sparsity"],
    )
    row = [f"{found['size']['median']:.3f}", *(f"{share:.2%}" for share in shares)]
    table(
        "The first weights", ["median size", "above 256 lr", "frozen in BF16", "predicted"], [row]
    )


def print_patches(study: Study) -> None:
    methods = ("paper", "values", "no_context", "context")
    rows = []
    for label in study.pairs:
        for k in (1, 8):
            sizes = [study.mean(label, k, "steps", 0, "bytes", method) for method in methods]
            changed = study.mean(label, k, "steps", 0, "changed")
            dense = study.mean(label, k, "dense_bytes")
            cells = (f"{size / 1e3:,.0f} kB ({8 * size / changed:.1f})" for size in sizes)
            rows.append([label, k, *cells, *(f"{x / sizes[-1]:,.1f}" for x in (sizes[0], dense))])
    columns = ["run", "k", *methods, "paper / ours", "dense / ours"]
    table("Patches, and bits for each change", columns, rows)


def print_rewards(study: Study) -> bool:
    """Returns whether reward rose by over twice its standard error, with the default weights."""
    rows = []
    rose: dict[Run, bool] = {}
    for label, run in study.runs.items():
        rewards, passes = list(run.series("reward").values()), run.series("pass_at_1")
        span = len(rewards) // 8
        first, last = rewards[:span], rewards[-span:]
        error = ((stdev(first) ** 2 + stdev(last) ** 2) / span) ** 0.5
        rise = fmean(last) - fmean(first)
        rose[run] = rise > 2 * error
        means = f"{fmean(first):.3f} to {fmean(last):.3f}", f"{rise:+.3f} ± {error:.3f}"
        passed = f"{passes[0]:.3f} to {passes[len(rewards)]:.3f}" if passes else ""
        rows.append([label, len(rewards), *means, passed])
    table("Reward", ["run", "steps", "first and last eighth", "rise", "pass@1"], rows)
    return rose[study.master]


def main() -> int:
    parser = argparse.ArgumentParser(description="Reruns the paper's sparsity experiments.")
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--compute", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--plots", type=Path, help="the folder for the plots (default: WORK)")
    args = parser.parse_args()
    study = Study(args.model, args.work, args.compute)
    print_weights(study)
    print_sparsity(study)
    print_patches(study)
    rose = print_rewards(study)
    draw_plots(study, (args.plots or args.work) / "sparsity.svg")
    print("\nReward rises:", "met" if rose else "MISSED")
    return int(not rose)


if __name__ == "__main__":
    sys.exit(main())
