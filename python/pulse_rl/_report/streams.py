"""The section for streams: their history, and where in the model they change."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from itertools import accumulate, pairwise

from pulse_rl._records import VersionInfo
from pulse_rl._report import units
from pulse_rl._report.blocks import Axis, Bars, Curve, Grid, Note, Plot, Section, Table
from pulse_rl._report.stream_history import StreamHistory, TensorChanges

# The first number in a tensor's name is taken for its layer. Any others count experts.
_NUMBER = re.compile(r"(?<![^.])[0-9]{1,6}(?![^.])")
_BUSIEST_TENSORS = 8
_MOST_KINDS = 24
_SHARE = "The share of its weights that a version changes."


def stream_section(streams: Sequence[StreamHistory]) -> Section:
    counted = [(n, stream.changes) for n, stream in enumerate(streams) if stream.changes]
    return Section(
        "Stream",
        [stream.label for stream in streams],
        [Note(n, notes) for n, stream in enumerate(streams) if (notes := _notes(stream))],
        [_summary(stream) for stream in streams],
        [
            *_history(streams),
            *_breakdowns([stream.changes for stream in streams]),
            *(_grid(n, changes) for n, changes in counted),
        ],
        [
            *(_events(n, stream) for n, stream in enumerate(streams)),
            *(_tensors(n, changes) for n, changes in counted),
        ],
    )


def _notes(stream: StreamHistory) -> list[str]:
    notes = []
    if diverged := [info.version for info in stream.versions if info.has_diverged]:
        notes.append(
            f"{len(diverged)} of the versions have NaN or infinite weights. The first is version "
            f"{diverged[0]}, and the last is version {diverged[-1]}."
        )
    if stream.why_no_changes:
        notes.append(stream.why_no_changes)
    return notes


def _summary(stream: StreamHistory) -> dict[str, str]:
    first, newest = stream.versions[0], stream.versions[-1]
    rows = {
        "versions": str(len(stream.versions)),
        "newest step": str(newest.step),
        "published over": units.seconds(newest.time - first.time),
        "weights": units.count(newest.elements),
        "dense size": units.size(newest.dense_bytes),
    }
    if patches := [info for info in stream.versions if not info.full]:
        size = statistics.fmean(info.bytes for info in patches)
        rows["changed, mean"] = units.share(statistics.fmean(p.share_changed for p in patches))
        rows["patch, mean"] = units.size(size)
        rows["smaller than dense"] = units.times(units.ratio(newest.dense_bytes, size))
    if stream.status.stored_bytes is not None:
        rows["stored now"] = units.size(stream.status.stored_bytes)
    if stream.changes:
        rows["changes counted in"] = f"versions {stream.changes.first} to {stream.changes.last}"
    return rows


def _history(streams: Sequence[StreamHistory]) -> list[Plot]:
    def of_patches(value: Callable[[VersionInfo], float]) -> list[Curve]:
        return [
            Curve(n, [(v.version, math.nan if v.full else value(v)) for v in stream.versions[1:]])
            for n, stream in enumerate(streams)
        ]

    intervals, totals, bad = [], [], []
    for n, stream in enumerate(streams):
        versions, numbers = stream.versions, range(len(stream.versions))
        gaps = [(new.version, max(new.time - old.time, 0)) for old, new in pairwise(versions)]
        intervals.append(Curve(n, gaps))
        everything = accumulate(v.bytes + stream.anchor_bytes.get(v.version, 0) for v in versions)
        patches = accumulate(0 if v.full else v.bytes for v in versions)
        totals.append(Curve(n, list(zip(numbers, everything, strict=True)), "with full copies"))
        totals.append(Curve(n, list(zip(numbers, patches, strict=True)), "patches alone"))
        if any(info.has_diverged for info in versions):
            held = [
                (v.version, math.nan if v.non_finite is None else v.non_finite) for v in versions
            ]
            bad.append(Curve(n, held))
    x, size = Axis(label="version", whole=True), Axis(units.size)
    return [
        Plot(
            "Weights changed",
            "The share that differs from the version before.",
            x,
            Axis(units.share),
            of_patches(lambda info: info.share_changed),
        ),
        Plot("Patch size", "What a worker downloads.", x, size, of_patches(lambda v: v.bytes)),
        Plot("Time between versions", "By the trainer's clock.", x, Axis(units.seconds), intervals),
        Plot("Uploaded in all", "Anchors that were deleted are left out.", x, size, totals),
        Plot("NaN or infinite weights", "In each version.", x, Axis(whole=True), bad),
    ]


def _shares(changes: TensorChanges | None, group: Callable[[str], str]) -> dict[str, float]:
    """For each group of tensors, in the order of their names. "" leaves a tensor out."""
    changed: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    if changes is not None:
        for name, count in changes.elements.items():
            changed[group(name)] += changes.changed[name]
            elements[group(name)] += count
    return {name: changed[name] / count for name, count in elements.items() if name and count}


def _kind(name: str) -> str:
    return _NUMBER.sub("*", name)


def _layer(name: str) -> str:
    found = _NUMBER.search(name)
    return str(int(found[0])) if found else ""


def _largest(shares: Sequence[dict[str, float]], count: int) -> list[dict[str, float]]:
    ranked = sorted((-share, name) for own in shares for name, share in own.items())
    names = list(dict.fromkeys(name for _, name in ranked))[:count]
    return [{name: own[name] for name in names if name in own} for own in shares]


def _breakdowns(changes: Sequence[TensorChanges | None]) -> list[Plot | Bars]:
    layers = [
        Curve(n, sorted((int(layer), share) for layer, share in _shares(own, _layer).items()))
        for n, own in enumerate(changes)
    ]
    kinds = _largest([_shares(own, _kind) for own in changes], _MOST_KINDS)
    tensors = _largest([_shares(own, str) for own in changes], _BUSIEST_TENSORS)
    return [
        Plot(
            "Changes by layer", _SHARE, Axis(label="layer", whole=True), Axis(units.share), layers
        ),
        Bars("Changes by kind of tensor", _SHARE, units.share, kinds),
        Bars("The tensors that change most", _SHARE, units.share, tensors),
    ]


def _grid(dataset: int, changes: TensorChanges) -> Grid:
    rows: dict[str, dict[int, float]] = {}
    cells = _shares(changes, lambda name: _layer(name) and f"{_layer(name)} {_kind(name)}")
    for cell, share in cells.items():
        layer, kind = cell.split(" ", 1)
        rows.setdefault(kind, {})[int(layer)] = share
    return Grid("Where the model changes", _SHARE, "layer", units.share, rows, dataset)


def _events(dataset: int, stream: StreamHistory) -> Table:
    rows = []
    for info in stream.versions:
        events = [f"pin {name}" for name, at in stream.status.pins.items() if at == info.version]
        events += ["full copy"] * info.full + ["anchor"] * (info.version in stream.anchor_bytes)
        if info.reverts_to is not None:
            events.append(f"revert to version {info.reverts_to}")
        if info.turned_non_finite:
            events.append(f"{info.turned_non_finite:,} turned NaN or infinite")
        if events:
            rows.append([str(info.version), str(info.step), _utc(info.time), ", ".join(events)])
    heading = ["version", "step", "time (UTC)", "what"]
    return Table("Pins, anchors and reverts", [heading, *rows], dataset)


def _utc(time: float) -> str:
    try:
        return f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, OSError, ValueError):
        return "-"


def _tensors(dataset: int, changes: TensorChanges) -> Table:
    rows = [[name, units.share(share)] for name, share in _shares(changes, str).items()]
    return Table("Every tensor", [["tensor", "changed"], *rows], dataset)
