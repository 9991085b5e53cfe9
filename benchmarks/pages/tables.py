"""The tables of the manual. Each function yields a heading and then the rows of one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from benchmarks.codecs.results import ALL_CORES, AVX2, LABELS, ONE_THREAD, PEERS, Kind, Section
from benchmarks.common.measuring import MB
from benchmarks.common.report import rounded

from .saved import MISSING, Saved, shown

Rows = Iterator[list[str]]


@dataclass(frozen=True)
class Generated:
    rows: Callable[..., Rows]
    files: tuple[str, ...]  # The raw results that `rows` takes as its arguments.


TABLES: dict[str, Generated] = {}


def table(name: str, *files: str) -> Callable[[Callable[..., Rows]], None]:
    return lambda rows: TABLES.update({name: Generated(rows, files)})


@table("step", "step-small", "step-large")
def _(small: Saved, large: Saved) -> Rows:
    yield ["Weights", small.cell("weights"), large.cell("weights")]
    for title, label in {
        "Patch": "patch",
        "The trainer waits for the encoding": "encode",
        "The trainer uploads the patch": "upload",
        "The worker downloads it": "download",
        "The worker decodes and verifies it": "verify",
        "The worker's model pauses for the write": "pause",
        "The worker's side in all": "the worker's side",
        "**The whole sync**": "whole sync",
        "A dense copy would need, each way": "a dense copy, one way",
        "Memory that the trainer adds, with its mirror": "memory that the trainer adds",
        "Memory that the worker adds": "memory that the worker adds",
    }.items():
        yield [title, small.cell(label), large.cell(label)]
    yield ["Publishing version 0", small.cell("version 0, encoded and uploaded"), ""]
    yield ["A new worker's cold start", small.cell("cold start"), ""]


@table("throughput", "throughput")
def _(saved: Saved) -> Rows:
    yield ["Method", "Sent", "A sync", "Throughput, of one machine's", "Shortest step for 95%"]
    for case in _subjects(saved):
        if case.endswith("Mbit/s"):
            names = "sent", "sync", "throughput", "shortest step for 95%"
            yield [case, *(saved.cell(f"{case}: {name}") for name in names)]


@table("engine pause", "engine-pause")
def _(saved: Saved) -> Rows:
    yield ["Server and model", "In place", "A full reload", "In place / reload", "`sparse_disk`"]
    for case in _subjects(saved):
        cells = [saved.cell(f"{case}: {name}") for name in ("in place", "full reload")]
        peer = f"{case}: sparse_disk"
        share = saved.cell(f"{case}: in place / full reload", "{:.2f}")
        yield [case, *cells, share, saved.cell(peer) if peer in saved.results else ""]


@table("engine host", "engine-host")
def _(saved: Saved) -> Rows:
    yield ["Stream and ranks", "Memory added / model", "At its peak", "Download / patch"]
    for case in _subjects(saved):
        names = "memory", "peak memory", "download"
        yield [case, *(saved.cell(f"{case}: {name}", "{:.2f}") for name in names)]


def _changed(section: Section) -> str:
    return f"{shown(100 * section.share_changed, '%')} of {section.dtype}"


@table("patch sizes", "codec-sizes")
def _(saved: Saved) -> Rows:
    methods = ["context", "values", *PEERS]
    names = ["`context`", "`values`", *(LABELS[peer] for peer in PEERS)]
    yield ["Changed", "Step", *names, "`context` / entropy bound"]
    steps = [one for one in saved.sections() if one.kind is not Kind.ANCHORS]
    for one in sorted(steps, key=lambda one: one.kind is Kind.ALL_CHANGED):
        smaller = (shown(one.dense_bytes / one.sizes[method], "x") for method in methods)
        row = [
            _changed(one),
            one.origin,
            *smaller,
            f"{one.sizes['context'] / one.entropy_bytes:.2f}",
        ]
        yield [f"**{cell}**" for cell in row] if one.kind is Kind.STANDARD else row


def _multiples(section: Section, method: str, setting: str = ONE_THREAD) -> list[str]:
    """Of the time of memcmp on one thread."""
    if (times := section.times.get(setting, {}).get(method)) is None:
        return [MISSING] * 2
    memcmp = section.memcmp[ONE_THREAD]
    return [
        f"{rounded(taken / memcmp, 2)}×" if taken else "" for taken in (times.diff, times.apply)
    ]


@table("codec speed", "codec-speed")
def _(saved: Saved) -> Rows:
    yield ["Method", "Making a patch", "Applying it"]
    for one in (one for one in saved.sections() if one.kind is Kind.STANDARD):
        yield ["**PULSE context**", *_multiples(one, "context")]
        yield ["PULSE context, limited to AVX2", *_multiples(one, "context", AVX2)]
        yield ["PULSE context, on two threads", *_multiples(one, "context", ALL_CORES)]
        for method in "values", *PEERS:
            yield [LABELS[method], *_multiples(one, method)]
        size = shown(one.dense_bytes / MB, "MB")
        yield [f"The time of `memcmp`, for {size}", shown(one.memcmp[ONE_THREAD], "s"), ""]


@table("codec speed by share", "codec-speed-by-share")
def _(saved: Saved) -> Rows:
    yield ["Changed", "Making a patch", "Applying it"]
    for one in saved.sections():
        yield [_changed(one), *_multiples(one, "context")]


@table("anchors", "codec-speed")
def _(saved: Saved) -> Rows:
    yield ["Format", "Method", "Size", "Compressing", "Decompressing"]
    for one in (one for one in saved.sections() if one.kind is Kind.ANCHORS):
        for method, times in one.times[ONE_THREAD].items():
            assert times.apply is not None
            speeds = (one.dense_bytes / MB / taken for taken in (times.diff, times.apply))
            size = shown(100 * one.sizes[method] / one.dense_bytes, "%")
            yield [one.dtype, LABELS[method], size, *(f"{speed:,.0f} MB/s" for speed in speeds)]


@table("disk", "disk")
def _(saved: Saved) -> Rows:
    variants = "as shipped", "no syncs", "no early write-back"
    title = f"Command, on {saved.cell('weights')}"
    yield [title, "As shipped", "Without waiting", "Without the early start"]
    for title, command in {
        "`diff`": "diff",
        "`apply`": "apply",
        "`publish`, version 0": "publish version 0",
        "`publish`, a patch": "publish a patch",
        "`pull`, version 0": "pull version 0",
        "`pull`, a patch": "pull a patch",
    }.items():
        yield [title, *(saved.cell(f"{command}, {variant}") for variant in variants)]


@table("python", "python")
def _(saved: Saved) -> Rows:
    yield ["Weights", saved.cell("weights")]
    for title, label in {
        "`publish`, an ordinary step": "publish",
        "`publish`, a step that starts an anchor": "publish that starts an anchor",
        "`publish`, right after that, while the anchor is compressed": "publish right after that",
        "`publish`, version 0": "publish of version 0",
        "`apply_to`, with a mirror": "pause, mirror",
        "`apply_to`, with `target=`": "pause, target",
        "A plain copy of the weights": "dense copy, target",
        "Memory that the trainer adds": "memory that the trainer adds",
        "Memory that a worker adds, with a mirror": "memory that the worker adds, mirror",
        "Memory that a worker adds, with `target=`": "memory that the worker adds, target",
    }.items():
        yield [title, saved.cell(label)]


@table("catch up", "catch-up")
def _(saved: Saved) -> Rows:
    yield [f"On {saved.cell('weights')}", "All at once", "One at a time"]
    readers = {"`pulse pull`": "pull", "`pulse apply`": "apply", "A `Subscriber`": "subscriber"}
    for title, label in readers.items():
        yield [title, saved.cell(f"{label}, at once"), saved.cell(f"{label}, one at a time")]


@table("base model", "base-model")
def _(saved: Saved) -> Rows:
    yield [f"As a share of {saved.cell('a dense copy')} of weights", "With the base", "With none"]
    for title, label in {
        "A new worker's download, at the last step": "cold download at the last step",
        "The same, at the worst step for the base": "cold download at the longest route",
        "The whole stream in the store": "stored",
    }.items():
        cases = "with the base", "with no base"
        yield [title, *(saved.cell(f"{case}: {label}", "{:.1f}%") for case in cases)]


@table("cold start", "cold-start")
def _(saved: Saved) -> Rows:
    yield ["The base is in", "Downloaded", "Cold start", "Of that, the model pauses"]
    for title, case in ("The worker's model", "its own model"), ("A seed", "a seed on disk"):
        names = "downloaded", "cold start", "pause"
        yield [title, *(saved.cell(f"base in {case}: {name}") for name in names)]


@table("replica", "replica")
def _(saved: Saved) -> Rows:
    yield [f"On {saved.cell('dense size')}", "Through a replica", "Straight from the bucket"]
    for title, label in {
        "Copies of the stream across the link": "copies across the link",
        "Bytes across the link": "bytes across the link",
        "The last follower's lag": "last follower's lag",
    }.items():
        yield [title, saved.cell(f"replica: {label}"), saved.cell(f"control: {label}")]
    yield ["The replica's longest lag", saved.cell("the replica's longest lag"), ""]
    yield ["One transfer", saved.cell("one transfer"), ""]


@table("traffic", "traffic")
def _(saved: Saved) -> Rows:
    yield ["Quantity", "Result"]
    for title, label in {
        "Steps between anchors": "steps between anchors",
        "Upload for each step": "upload for each step",
        "The same, by the paper's method": "upload for each step, by the paper's method",
        "Requests to read the newest version": "requests to find the newest version",
        "The same, if the `latest` hint is lost": "requests to find it without the hint",
        "Requests for a new worker's first pull": "requests for a cold pull",
        "Mean requests for an idle poll": "requests for an idle poll",
    }.items():
        yield [title, saved.cell(label)]


@table("bus", "gpu-bus")
def _(saved: Saved) -> Rows:
    yield ["Side", "Share of the model sent"]
    sides = {
        "A trainer with `mirror_on_gpu=True`": "device mirror",
        "A worker with `target=`": "target",
    }
    for title, case in sides.items():
        yield [title, saved.cell(f"bytes over the bus, {case}", "{:.1f}%")]


@table("instructions", "gpu-instructions")
def _(saved: Saved) -> Rows:
    kernels = "scan for context", "scan for values", "counting classes", "CRC"
    yield ["Format", "Scan for `context`", "Scan for `values`", "Counting classes", "CRC"]
    for dtype in "FP8", "BF16", "F32":
        yield [dtype, *(saved.cell(f"sm_90, {dtype}: {name}", "{:.1f}") for name in kernels)]


@table("analyze speed", "analyze-speed")
def _(saved: Saved) -> Rows:
    yield [f"Command, on {saved.cell('weights')}", "Time", "Time / that of `pulse diff`"]
    for command in "analyze", "analyze --exact":
        yield [f"`pulse {command}`", saved.cell(command), saved.ratio(command, "diff")]


@table("loco round", "loco-round")
def _(saved: Saved) -> Rows:
    yield ["Mode", "LoCo", "PyTorch", "Memory that LoCo adds"]
    for mode in "tuned", "paper":
        names = "LoCo", "PyTorch", "memory that LoCo adds"
        yield [f"`{mode}`", *(saved.cell(f"{mode}: {name}") for name in names)]


@table("proof cost", "proof-cost")
def _(saved: Saved) -> Rows:
    yield ["Generating the batch", "Added by the proofs"]
    yield [saved.cell("text: generation"), saved.cell("text: added by proofs")]


@table("pooled evidence", "proof-pooling")
def _(saved: Saved) -> Rows:
    yield ["Worker", "Default tolerances", "Calibrated tolerances"]
    default, calibrated = (
        {
            worker: f"{tokens.replace('Not suspended', '–')} ({high})"
            for worker, _, high, tokens in saved.results[f"{name} tolerances"]["rows"]
        }
        for name in ("default", "calibrated")
    )
    for worker, cell in default.items():
        yield [worker, cell, calibrated.get(worker, "")]  # Calibration fitted only BF16.


@table("votes for rivals", "proof-rivals")
def _(saved: Saved) -> Rows:
    yield saved.results["votes"]["columns"]
    yield from saved.results["votes"]["rows"]


@table("cost of a rival", "proof-rivals")
def _(saved: Saved) -> Rows:
    yield ["A group under the model", "Under its 8-bit rounding"]
    yield [saved.cell(f"{name} replay of a group") for name in ("plain", "rounded")]


@table("deployment", "roles-deployment")
def _(saved: Saved) -> Rows:
    yield ["Run", "pass@1 at the start", "At the end", "Each seed", "Weights unchanged", "Patch"]
    for name, seeds in saved.results["curves"]["value"].items():
        first, last = ([[*one["pass_at_1"].values()][at] for one in seeds] for at in (0, -1))
        unchanged, patch = (
            fmean(value for one in seeds for value in one[key].values())
            for key in ("weight_sparsity", "patch_bytes")
        )
        yield [
            name,
            *(f"{fmean(values):.2f}" for values in (first, last)),
            ", ".join(f"{value:.2f}" for value in last),
            f"{unchanged:.1%}",
            shown(patch / MB, "MB"),
        ]


@table("worker speed", "roles-engine")
def _(saved: Saved) -> Rows:
    yield ["Sampling", "Tokens a second", "The proofs' share of the time", "Accepted"]
    for loop in ("The worker's own loop", "vLLM"):
        names = "tokens a second", "the proofs' share", "accepted"
        yield [loop, *(saved.cell(f"{loop}: {name}") for name in names)]


def _subjects(saved: Saved) -> list[str]:
    """The distinct beginnings of labels that have the form "subject: quantity"."""
    return list(dict.fromkeys(label.partition(":")[0] for label in saved.results))


@table("coding", "coding")
def _(saved: Saved) -> Rows:
    yield ["Step", "The paper's method", "`values`", "Distances moved", "`context`"]
    for step in _subjects(saved):
        encoders = "paper", "values", "no_context", "context"
        yield [step, *(saved.cell(f"{step}: {name}", "{:.1f}") for name in encoders)]


@table("prediction", "prediction")
def _(saved: Saved) -> Rows:
    yield ["Run", "Predicted, if every step is full", "Predicted, typical", "Measured"]
    for run in _subjects(saved):
        shares = "full steps", "typical", "measured"
        yield [run, *(saved.cell(f"{run}: {name}", "{:.2f}%") for name in shares)]


def _loco_cells(saved: Saved, run: str) -> list[str]:
    """A run with absences, or of one site, has no figures for its bytes."""
    share = f"{run}: share of dense's gain"
    seeds = saved.results.get(share, {}).get("detail", "").partition("[")[2].rstrip("]")
    up, down = f"{run}: fewer bytes up", f"{run}: down"
    return [
        saved.cell(share, "{:.0f}%") + (f" ({seeds})" if "," in seeds else ""),
        f"{saved.cell(up)}, {saved.cell(down)}" if up in saved.results else "",
    ]


def _loco_methods(saved: Saved, *counts: int) -> Rows:
    titles = "share of the gain", "fewer bytes up, down"
    yield ["Method", *(f"{count} sites: {title}" for count in counts for title in titles)]
    for method in dict.fromkeys(subject.rpartition(", ")[0] for subject in _subjects(saved)):
        if method != "dense":
            runs = (f"{method}, {count} sites" for count in counts)
            yield [f"`{method}`", *(cell for run in runs for cell in _loco_cells(saved, run))]


@table("loco quality", "loco-quality")
def _(saved: Saved) -> Rows:
    return _loco_methods(saved, 4, 8)


@table("loco more seeds", "loco-more-seeds")
def _(saved: Saved) -> Rows:
    return _loco_methods(saved, 4)


@table("loco tuning", "loco-tuning")
def _(saved: Saved) -> Rows:
    return _loco_methods(saved, 4)


@table("loco smollm2", "loco-smollm2")
def _(saved: Saved) -> Rows:
    return _loco_methods(saved, 2)


@table("loco publishing", "loco-smollm2", "loco-publishing")
def _(smollm2: Saved, small: Saved) -> Rows:
    yield ["Model", "Mode", "BF16 weights changed in a round", "Patch, smaller than BF16"]
    for model, saved in ("SmolLM2, round 6", smollm2), ("The small model, round 40", small):
        for run in _subjects(saved):
            labels = f"{run}: BF16 weights changed in a round", f"{run}: patch, smaller than BF16"
            if labels[0] in saved.results:
                yield [model, f"`{run.rpartition(', ')[0]}`", *map(saved.cell, labels)]


@table("loco traffic", "loco-traffic")
def _(saved: Saved) -> Rows:
    yield ["Measured", "Result", "Target"]
    for label, figure in saved.results.items():
        bound = "at_least" if "at_least" in figure else "at_most"
        target = f"{bound.replace('_', ' ').capitalize()} {figure[bound]:g}"
        yield [label.capitalize(), saved.cell(label), target]
