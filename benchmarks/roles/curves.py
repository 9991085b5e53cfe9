"""Draws the training logs of several kinds of run side by side, with a line for each seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from matplotlib.figure import Figure

from benchmarks.common.plots import save_plot

Curves: TypeAlias = dict[str, dict[int, float]]  # For each key of a log, its value at each step.

PANELS = {
    "pass_at_1": ("held-out pass@1", 1.0),
    "weight_sparsity": ("weights unchanged by a step, %", 100.0),
    "patch_bytes": ("patch, MB", 1e-6),
}
_COLOURS = "0.55", "#0b62c4", "#b4500f"


def draw_curves(runs: Mapping[str, Sequence[Curves]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, (key, (label, scale)) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        for (name, seeds), colour in zip(runs.items(), _COLOURS, strict=True):
            for number, curves in enumerate(seeds):
                values = [scale * value for value in curves[key].values()]
                shown = name if number == 0 and key == "pass_at_1" else None
                axes.plot(list(curves[key]), values, color=colour, linewidth=1, label=shown)
        axes.set(xlabel="step", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save_plot(figure, path)
