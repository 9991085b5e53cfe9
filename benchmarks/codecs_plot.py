"""Draws the README's plot: the size of a patch against the time to make it, and to apply it."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from codecs_results import CODECS, ONE, PEERS, Results, Section
from codecs_table import LABELS, title
from figures import MB
from matplotlib.figure import Figure

_OURS, _THEIRS, _LIMIT = "#0b62c4", "#b4500f", "0.4"
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pulse", "font.size": 10.5}


def draw_plot(results: Results, path: Path) -> None:
    section = next(each for each in results.sections if each.kind == "headline")
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8.6, 4.2), layout="constrained")
        making, applying = figure.subplots(1, 2, sharex=True, sharey=True)
        _draw_panel(making, section, "diff_seconds", "Making a patch")
        _draw_panel(applying, section, "apply_seconds", "Applying it")
        making.set_ylabel("patch size, MB")
        figure.suptitle(f"{results.model}\n{title(section)}, one thread", fontsize="medium")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Any, section: Section, direction: str, heading: str) -> None:
    memcmp = section.memcmp_seconds[ONE]
    measures = {method: section.methods[method][ONE] for method in CODECS + PEERS}
    slowest = max(max(each.diff_seconds, each.apply_seconds or 0) for each in measures.values())
    largest = max(each.bytes for each in measures.values()) / MB
    axes.set(xscale="log", xlim=(0.75, 1.6 * slowest / memcmp), ylim=(0, 1.15 * largest))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set(title=heading, xlabel="time, in multiples of memcmp")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)

    floor = (section.floor_bytes or 0) / MB
    axes.axvline(1, color=_LIMIT, linestyle=":")
    axes.axhline(floor, color=_LIMIT, linestyle=":")
    corner = (axes.get_xlim()[1], floor)
    axes.annotate(
        "entropy floor", corner, (0, -12), textcoords="offset points", ha="right", color=_LIMIT
    )
    for method, measure in measures.items():
        point = (getattr(measure, direction) / memcmp, measure.bytes / MB)
        colour = _OURS if method in CODECS else _THEIRS
        axes.plot(*point, "o", color=colour, markersize=9 if method == "context" else 7)
        at_right = point[0] > (slowest / memcmp) ** 0.7
        axes.annotate(
            LABELS[method],
            point,
            (-8 if at_right else 8, 4 if method == "context" else -3),
            textcoords="offset points",
            ha="right" if at_right else "left",
            color=colour,
            weight="bold" if method == "context" else "normal",
        )
