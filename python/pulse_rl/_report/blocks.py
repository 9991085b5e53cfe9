"""What a page holds. Every string here is plain text, which only `page` turns into HTML."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pulse_rl._report import units
from pulse_rl._report.fields import Fields
from pulse_rl._report.inputs import Dataset

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    unit: units.Unit = units.plain
    label: str = ""
    log: bool = False
    whole: bool = False  # Ticks fall on whole numbers.


@dataclass(frozen=True)
class Curve:
    dataset: int  # Its place in the section's labels.
    points: Sequence[Point]  # NaN leaves a gap.
    variant: str = ""  # Tells one dataset's curves apart.


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    x: Axis
    y: Axis
    curves: Sequence[Curve]
    marks: Sequence[float] = ()  # A vertical line for each dataset.
    noisy: bool = False  # Long curves get a running mean.


@dataclass(frozen=True)
class Bars:
    title: str
    caption: str
    unit: units.Unit
    values: Sequence[dict[str, float]]  # For each dataset, by the bar's name.


@dataclass(frozen=True)
class Grid:
    """Cells that are the darker the larger their value is."""

    title: str
    caption: str
    column_label: str
    unit: units.Unit
    rows: dict[str, dict[int, float]]  # By the row's name, and then by the column's number.
    dataset: int


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str]]  # The first holds the headings.
    dataset: int | None = None  # If it is about only one.


@dataclass(frozen=True)
class Note:
    dataset: int
    sentences: Sequence[str]
    commands: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """All inputs of one kind. A chart with nothing to show is left out."""

    title: str
    labels: Sequence[str]
    notes: Sequence[Note]
    summaries: Sequence[dict[str, str]]  # For each dataset, by the row's name.
    charts: Sequence[Plot | Bars | Grid]
    tables: Sequence[Table] = ()  # Folded.


def points(rows: Iterable[Fields], x: str, y: str, *within: str) -> list[Point]:
    """`within` leads to the object that holds `y`."""
    found = []
    for row in rows:
        holder = row
        for key in within:
            holder = holder.child(key)
        found.append((row.number(x), holder.number(y)))
    return found


def size_points(bins: Sequence[Fields], value: Callable[[Fields], float]) -> list[Point]:
    """At the middle of each bin of weight sizes. The bin of zeros has no place on a log axis."""
    return [
        (abs(entry.number("from") * entry.number("to")) ** 0.5, value(entry))
        for entry in bins
        if entry.number("from") > 0
    ]


def size_shares(bins: Sequence[Fields], key: str) -> list[Point]:
    total = sum(entry.number(key) for entry in bins)
    return size_points(bins, lambda entry: units.ratio(entry.number(key), total))


def verdicts(datasets: Sequence[Dataset]) -> list[Note]:
    return [Note(n, s.fields.child("verdict").texts("text")) for n, s in enumerate(datasets)]


def side_by_side(labels: Sequence[str], columns: Sequence[dict[str, str]]) -> list[list[str]]:
    """A table's rows, with a column for each dataset."""
    names = dict.fromkeys(name for column in columns for name in column)
    return [["", *labels], *([name, *(c.get(name, "-") for c in columns)] for name in names)]
