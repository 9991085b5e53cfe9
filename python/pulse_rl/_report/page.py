"""Turns sections into one HTML page, with no scripts and nothing to fetch."""

import colorsys
import html
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pulse_rl._report.blocks import Bars, Grid, Note, Plot, Section, Table, side_by_side
from pulse_rl._report.drawing import Pen, draw, has_points, mean_length

# Okabe and Ito's, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ((), (5, 2.5), (1.5, 2), (6, 2, 1.5, 2))
_GREY = "#57606a"
_MOST_COLUMN_LABELS = 32
_SLASH = re.compile(r"/(?=\w\w)")


def render_page(title: str, sections: Sequence[Section]) -> str:
    style = Path(__file__).with_name("page.css").read_text()
    body = "\n".join(_section(section, str(n)) for n, section in enumerate(sections))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{_text(title)}</title>
<style>{style}</style>
</head>
<body>
<h1>{_text(title)}</h1>
{body}
</body>
</html>
"""


def _text(text: str) -> str:
    """Control characters and half characters are spelled out."""
    return html.escape("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text))


def _each(tag: str, texts: Iterable[str]) -> str:
    """A long path may wrap after a slash."""
    return "".join(f"<{tag}>{_SLASH.sub('/<wbr>', _text(text))}</{tag}>" for text in texts)


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    channels = colorsys.hls_to_rgb(index * 0.381966 % 1, 0.32 + 0.14 * (index % 3), 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _section(section: Section, salt: str) -> str:
    labels = section.labels
    charts = (_chart(chart, labels, f"{salt}.{n}") for n, chart in enumerate(section.charts))
    name = _each("small", labels) if len(labels) == 1 else ""
    summary = side_by_side(labels, section.summaries)
    parts = [
        f"<h2>{_text(section.title)} {name}</h2>",
        *(_note(note, labels) for note in section.notes),
        _table(summary) if len(labels) > 1 else _facts(section.summaries[0]),
        '<div class="charts">',
        *charts,
        "</div>",
        *(_folded(table, labels) for table in section.tables),
    ]
    return "<section>\n" + "\n".join(parts) + "\n</section>"


def _chart(chart: Plot | Bars | Grid, labels: Sequence[str], salt: str) -> str:
    if isinstance(chart, Plot):
        return _plot(chart, labels, salt)
    return _bars(chart, labels) if isinstance(chart, Bars) else _grid(chart, labels)


def _note(note: Note, labels: Sequence[str]) -> str:
    name = _each("h3", [labels[note.dataset]]) if len(labels) > 1 else ""
    content = name + _each("p", note.sentences) + _each("code", note.commands)
    return f'<div class="note" style="border-color:{_colour(note.dataset)}">{content}</div>'


def _facts(facts: dict[str, str]) -> str:
    items = (f"<div>{_each('dt', [name])}{_each('dd', [v])}</div>" for name, v in facts.items())
    return f"<dl>{''.join(items)}</dl>"


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = (f"<tr>{_each('td' if n else 'th', row)}</tr>\n" for n, row in enumerate(rows))
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _folded(table: Table, labels: Sequence[str]) -> str:
    title = table.title
    if table.dataset is not None and len(labels) > 1:
        title += f": {labels[table.dataset]}"
    return f"<details>{_each('summary', [title])}{_table(table.rows)}</details>"


def _figure(title: str, caption: str, content: str, keys: Iterable[tuple[str, Pen]]) -> str:
    legend = "".join(
        f'<li><svg viewBox="0 0 18 6"><path d="M0 3h18" stroke="{pen.colour}" stroke-width="2" '
        f'stroke-dasharray="{" ".join(map(str, pen.dashes)) or "none"}"/></svg>{_text(name)}</li>'
        for name, pen in keys
    )
    heading = f"<figcaption>{_each('h3', [title])}{_each('p', [caption])}</figcaption>"
    return f"<figure>{heading}{content}{f'<ul>{legend}</ul>' if legend else ''}</figure>"


def _dataset_keys(labels: Sequence[str], shown: Iterable[int]) -> list[tuple[str, Pen]]:
    return [(labels[n], Pen(_colour(n))) for n in dict.fromkeys(shown) if len(labels) > 1]


def _plot(plot: Plot, labels: Sequence[str], salt: str) -> str:
    """Colour marks the dataset and dashes the variant. With one dataset, colour marks that."""
    curves = [curve for curve in plot.curves if has_points(plot, curve)]
    if not curves:
        return ""
    alone = len(labels) == 1
    variants = {
        name: Pen(_colour(n)) if alone else Pen(_GREY, _DASHES[n])
        for n, name in enumerate(dict.fromkeys(curve.variant for curve in curves))
    }
    pens = [
        variants[c.variant] if alone else Pen(_colour(c.dataset), variants[c.variant].dashes)
        for c in curves
    ]
    marks = [(x, Pen(_GREY if alone else _colour(n))) for n, x in enumerate(plot.marks)]
    drawing = draw(plot, list(zip(curves, pens, strict=True)), marks, salt)
    drawing = drawing.replace("<svg", f'<svg aria-label="{_text(plot.title)}"', 1)
    keys = _dataset_keys(labels, (curve.dataset for curve in curves))
    keys += [(name, pen) for name, pen in variants.items() if name]
    smoothing = f" Bold: the mean of {length} points." if (length := mean_length(plot)) else ""
    return _figure(plot.title, plot.caption + smoothing, drawing, keys)


def _bars(bars: Bars, labels: Sequence[str]) -> str:
    """In HTML, where long names can wrap."""
    rows: dict[str, list[tuple[int, float]]] = {}
    for dataset, values in enumerate(bars.values):
        for name, value in values.items():
            if math.isfinite(value):
                rows.setdefault(name, []).append((dataset, value))
    if not rows:
        return ""
    longest = max(value for row in rows.values() for _, value in row) or 1
    content = "".join(
        f"<div>{_each('span', [name])}"
        + "".join(
            f'<p><i style="--share:{value / longest:.4f};background:{_colour(dataset)}"></i>'
            f"{_text(bars.unit(value))}</p>"
            for dataset, value in row
        )
        + "</div>"
        for name, row in rows.items()
    )
    keys = _dataset_keys(labels, (n for n, values in enumerate(bars.values) if values))
    return _figure(bars.title, bars.caption, f'<div class="bars">{content}</div>', keys)


def _grid(grid: Grid, labels: Sequence[str]) -> str:
    """Each cell gives its value when it is pointed at."""
    columns = sorted({column for row in grid.rows.values() for column in row})
    if not columns:
        return ""
    most = max(value for row in grid.rows.values() for value in row.values())

    def cell(column: int, value: float | None) -> str:
        if value is None:
            return "<td></td>"
        tip = _text(f"{grid.column_label} {column}: {grid.unit(value)}")
        return f'<td title="{tip}"><i style="opacity:{value / (most or 1):.3f}"></i></td>'

    stride = math.ceil(len(columns) / _MOST_COLUMN_LABELS)
    numbers = (str(column) if n % stride == 0 else "" for n, column in enumerate(columns))
    rows = [_each("th", [grid.column_label, *numbers])] + [
        _each("th", [name]) + "".join(cell(column, row.get(column)) for column in columns)
        for name, row in grid.rows.items()
    ]
    table = "".join(f"<tr>{row}</tr>\n" for row in rows)
    style = f"color:{_colour(grid.dataset)}"
    content = f'<div class="scroll grid" style="{style}"><table>{table}</table></div>'
    caption = f"{grid.caption} The darkest is {grid.unit(most)}."
    return _figure(grid.title, caption, content, _dataset_keys(labels, [grid.dataset]))
