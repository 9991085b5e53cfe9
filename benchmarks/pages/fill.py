"""Puts the tables into the pages. A table follows a line `<!-- table: NAME -->`."""

import os
import re
from pathlib import Path

from benchmarks.common.folders import ROOT

from .saved import MISSING, Saved
from .tables import TABLES

PAGES = [
    ROOT / "docs/benchmarks.md",
    ROOT / "docs/guides/bases.md",
    ROOT / "docs/guides/fleet.md",
    ROOT / "docs/internals/cuda.md",
    ROOT / "docs/internals/streams.md",
    *sorted(ROOT.glob("docs/research/results/*.md")),
]
_TABLE = re.compile(r"^<!-- table: (.+) -->\n(?:\|.*\n)*(?:\nRaw results: .*\n)?", re.MULTILINE)


def markdown(name: str, page: Path) -> str:
    files = [Saved(file) for file in TABLES[name].files]
    heading, *rows = TABLES[name].rows(*files)
    rows = rows or [[MISSING] * len(heading)]
    lines = [f"| {' | '.join(row)} |" for row in (heading, *rows)]
    lines.insert(1, "|---" * len(heading) + "|")
    paths = (one.file for one in files if one.results)
    if links := [f"[{path.name}]({os.path.relpath(path, page.parent)})" for path in paths]:
        lines += ["", f"Raw results: {', '.join(links)}."]
    return "\n".join([f"<!-- table: {name} -->", *lines, ""])


def with_tables(text: str, page: Path) -> str:
    """The text of `page`, with every table made anew."""
    return _TABLE.sub(lambda found: markdown(found[1], page), text)


def tables_in(page: Path) -> list[str]:
    return _TABLE.findall(page.read_text())
