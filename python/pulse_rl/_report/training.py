"""The section for logs of `pulse-rl train`."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from pulse_rl._report import units
from pulse_rl._report.blocks import Axis, Curve, Note, Plot, Point, Section, Table, side_by_side
from pulse_rl._report.inputs import Dataset

_METRICS = {
    "reward": ("Reward", "The mean over a step's responses.", units.plain),
    "pass_at_1": ("pass@1", "Held-out problems answered correctly.", units.share),
    "weight_sparsity": ("Weight sparsity", "Weights that a step leaves the same.", units.share),
    "gradient_sparsity": ("Gradient sparsity", "Gradients that are exactly zero.", units.share),
    "patch_bytes": ("Patch size", "Of each version published.", units.size),
    "correct": ("Correct responses", "Among those trained on.", units.share),
    "response_tokens": ("Response length", "In tokens.", units.plain),
    "loss": ("Loss", "GRPO's objective, which stays near zero on fresh rollouts.", units.plain),
    "kl": ("KL divergence", "From the first weights.", units.plain),
    "clipped": ("Clipped tokens", "Those whose ratio left the clipping range.", units.share),
    "grad_norm": ("Gradient norm", "Before clipping.", units.plain),
    "seconds": ("Time", "Of a step.", units.seconds),
    "rejected_share": ("Rejected rollouts", "Of those that validators judged.", units.share),
    "staleness": ("Staleness", "The age of the groups trained on, in windows.", units.plain),
    "suspended": ("Suspended workers", "When each window opened.", units.plain),
    "loco_share_sent": ("PULSELoCo: entries sent", "In each round.", units.share),
    "loco_message_bytes": ("PULSELoCo: message size", "In each round.", units.size),
}
_OFF_WHEN_ZERO = ("kl", "clipped", "suspended")

_Log = dict[str, list[Point]]


def training_section(datasets: Sequence[Dataset]) -> Section:
    labels = [dataset.label for dataset in datasets]
    logs = [_series(dataset) for dataset in datasets]
    plots = [
        Plot(
            title,
            caption,
            Axis(label="step", whole=True),
            Axis(unit),
            [Curve(n, log[key]) for n, log in enumerate(logs)],
            noisy=key != "pass_at_1",
        )
        for key, (title, caption, unit) in _METRICS.items()
        if key not in _OFF_WHEN_ZERO or any(any(_values(log, key)) for log in logs)
    ]
    settings = [_settings(dataset) for dataset in datasets]
    differing = [
        name for name, *values in side_by_side(labels, settings)[1:] if len(set(values)) > 1
    ]
    summaries = [
        {"model": dataset.fields.text("model")}
        | {name: own.get(name, "-") for name in differing}
        | _summary(log)
        for dataset, own, log in zip(datasets, settings, logs, strict=True)
    ]
    notes = [Note(n, text) for n, log in enumerate(logs) if (text := _warnings(log))]
    tables = [Table("All settings", side_by_side(labels, settings))]
    return Section("Training", labels, notes, summaries, plots, tables)


def _series(dataset: Dataset) -> _Log:
    """Where a resumed run repeats a step, the later line counts."""
    by_step: dict[str, dict[float, float]] = defaultdict(dict)
    for line in dataset.lines:
        step = line.whole("step")
        for key in ("step", *_METRICS):
            if key in line.values:
                by_step[key][step] = line.number(key)
    return {key: sorted(by_step[key].items()) for key in ("step", *_METRICS)}


def _values(log: _Log, key: str) -> list[float]:
    return [value for _, value in log[key] if math.isfinite(value)]


def _settings(dataset: Dataset) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in dataset.fields.child("settings").values.items()
    }


def _summary(log: _Log) -> dict[str, str]:
    rows = {"last step": units.plain(max(_values(log, "step"), default=0))}
    if rewards := _values(log, "reward"):
        tenth = math.ceil(len(rewards) / 10)
        ends = fmean(rewards[:tenth]), fmean(rewards[-tenth:])
        rows["reward, first and last tenth"] = " → ".join(map(units.plain, ends))
    if passes := _values(log, "pass_at_1"):
        first_and_last = passes[:1] + passes[1:][-1:]
        rows["pass@1, first and last"] = " → ".join(map(units.share, first_and_last))
    for name, key, reduce in (
        ("weight sparsity, mean", "weight_sparsity", fmean),
        ("weight sparsity, least", "weight_sparsity", min),
        ("gradient sparsity, mean", "gradient_sparsity", fmean),
        ("patch, mean", "patch_bytes", fmean),
        ("PULSELoCo message, mean", "loco_message_bytes", fmean),
        ("time of a step, mean", "seconds", fmean),
    ):
        if values := _values(log, key):
            rows[name] = _METRICS[key][2](reduce(values))
    return rows


def _warnings(log: _Log) -> list[str]:
    if not log["step"]:
        return ["The log has no steps yet."]
    for key in ("loss", "grad_norm"):
        if steps := [step for step, value in log[key] if math.isnan(value)]:
            return [f"The run may have diverged: {key} is first not finite at step {steps[0]}."]
    return []
