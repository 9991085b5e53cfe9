"""Reads the inputs, and gives each dataset in them a short name."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pulse_rl._errors import CorruptError, InvalidArgumentError, NotFoundError, UnsupportedError
from pulse_rl._json_file import parse_json_values, read_json_values
from pulse_rl._report.fields import Fields

PIPE = "-"

_KINDS = ("train", "run", "weights", "plan")
_FORMAT = 1
_LOG_NAME = "log.jsonl"
_EXPECTED = (
    "give a stream, a training log, or what `pulse analyze` or `pulse plan` prints with --json"
)


@dataclass
class Dataset:
    """One training log, analysis or plan. An input may hold several."""

    kind: str
    label: str
    fields: Fields
    lines: list[Fields] = field(default_factory=list)  # Those after a log's header.


def file_of(name: str) -> Path | None:
    if name == PIPE:
        return None
    return Path(name, _LOG_NAME) if Path(name).is_dir() else Path(name)


def logs_of_replicas(name: str) -> list[str]:
    """Each replica's log, if `name` is the folder of a run under torchrun, and else `name`."""
    logs = map(str, Path(name).glob(f"rank-*/{_LOG_NAME}"))
    return sorted(logs, key=lambda log: (len(log), log)) or [name]


def read_datasets(inputs: list[str], labels: list[str] | None) -> list[Dataset]:
    if inputs.count(PIPE) > 1:
        raise InvalidArgumentError("the pipe, -, can be read only once")
    datasets = []
    for name, label in zip(inputs, labels or _labels(inputs), strict=True):
        datasets += _read(name, label)
    counts = Counter((dataset.kind, dataset.label) for dataset in datasets)
    seen: Counter[tuple[str, str]] = Counter()
    for dataset in datasets:
        seen[key := (dataset.kind, dataset.label)] += 1
        if counts[key] > 1:
            dataset.label += f" ({seen[key]})"
    return datasets


def _labels(inputs: list[str]) -> list[str]:
    """The shortest end of each path that sets it apart. A pipe's name says nothing."""
    paths: dict[str, tuple[str, ...]] = {}
    for name in inputs:
        if (file := file_of(name)) and file.is_file():
            path = Path(os.path.normpath(file.absolute()))
            paths[name] = (path.parent if path.name == _LOG_NAME else path.with_suffix("")).parts
    while len(set(paths.values())) > 1 and len({path[-1:] for path in paths.values()}) == 1:
        paths = {name: path[:-1] for name, path in paths.items()}

    def label(path: tuple[str, ...]) -> str:
        others = set(paths.values()) - {path}
        ends = (path[-length:] for length in range(1, len(path)))
        return "/".join(next((e for e in ends if all(o[-len(e) :] != e for o in others)), path[1:]))

    return [label(paths.get(name, ())) for name in inputs]


def _read(name: str, label: str) -> list[Dataset]:
    file = file_of(name)
    shown = str(file or "the pipe")
    datasets: list[Dataset] = []

    def in_log() -> bool:
        return bool(datasets) and datasets[-1].kind == "train"

    for line, value in _values(name, shown, in_log):
        place = f"{shown}, line {line}"
        if not isinstance(value, dict):
            raise CorruptError(f"{place}: not a JSON object; {_EXPECTED}")
        fields = Fields(place, value)
        if "kind" in value:
            datasets += _datasets(fields, label)
        elif "level" in value and "message" in value:  # From `pulse --json 2>&1`.
            if value["level"] == "error":
                raise CorruptError(f"{place}: pulse failed: {value['message']}")
        elif in_log():
            datasets[-1].lines.append(fields)
        elif "step" in value and "reward" in value:
            raise CorruptError(f"{place}: a step with no header; keep the log's first line")
        else:
            raise CorruptError(f'{place}: there is no "kind"; {_EXPECTED}')
    if not datasets:
        raise CorruptError(f"{shown} is empty; {_EXPECTED}")
    return datasets


def _values(name: str, shown: str, may_be_cut: Callable[[], bool]) -> Iterator[tuple[int, Any]]:
    file = file_of(name)
    if file and Path(name).is_dir() and not file.exists():
        raise NotFoundError(f"the folder {name} has no {_LOG_NAME}; {_EXPECTED}")
    if file:
        values = read_json_values(file, may_be_cut=may_be_cut)
    else:
        values = parse_json_values(sys.stdin.buffer.read(), shown, may_be_cut=may_be_cut)
    try:
        yield from values
    except CorruptError as error:
        raise CorruptError(f"{error}; {_EXPECTED}") from None


def _datasets(fields: Fields, label: str) -> list[Dataset]:
    kind = fields.text("kind")
    if kind not in _KINDS:
        raise UnsupportedError(f"{fields.place}: cannot plot the kind {kind!r}; {_EXPECTED}")
    if (version := fields.whole("format")) != _FORMAT:
        raise UnsupportedError(
            f"{fields.place}: this is format {version}, not {_FORMAT}; upgrade pulse-rl"
        )
    dataset = Dataset(kind, label or _own_name(kind, fields), fields)
    if fields.has("prediction"):
        return [dataset, Dataset("weights", dataset.label, fields.child("prediction"))]
    return [dataset]


def _own_name(kind: str, fields: Fields) -> str:
    if kind == "run":
        paths = [Path(entry.text("path")) for entry in fields.children("checkpoints")]
        above = (folder for path in paths[:1] for folder in path.parents)
        return next((f.name for f in above if all(f in p.parents for p in paths)), "") or kind
    return kind if kind == "plan" else fields.text("model" if kind == "train" else "path")
