"""Lays out the one table of `make bench`."""

from collections.abc import Iterator

from codecs_results import ALL, AVX2, ONE, Measure, Results, Section

LABELS = {
    "context": "PULSE context",
    "values": "PULSE values",
    "values-lz4": "PULSE values-lz4",
    "dense": "PULSE dense",
    "paper": "the paper's method",
    "xor": "dense XOR + zstd",
    "gaps-xor": "gaps + XOR + zstd",
    "anchor": "PULSE anchor",
    "zstd": "zstd level 1",
    "zipnn": "ZipNN",
    "command": "`pulse diff`, cached files",
}
_COMPARISONS = (
    ("context", "anchor", "context / anchor"),
    ("anchor", "zipnn", "PULSE anchor / ZipNN"),
    ("command", "paper", "command / the paper's"),
)
_CELL = 13


def heading(results: Results) -> Iterator[str]:
    yield f"{results.model}, on {results.processor} ({results.simd})."
    yield "Best times, in memory, with every round trip checked. A blank was not measured."
    yield "PULSE's times include its checksums, and the paper's its SHA-256; the others have none."
    yield ""
    sets = ["AVX-512", "AVX2"] if results.simd.startswith("AVX3") else [results.simd]
    titles = [*(f"one thread, {simd}" for simd in sets), f"{results.threads} threads"]
    units = ["ms, and x memcmp"] * len(sets) + ["ms, and speed-up"]
    for row in (titles, units):
        yield _line("", ("", "", ""), [f"{text:>{2 * _CELL}}" for text in row])
    yield _line("", ("MB", "smaller", "x floor"), ["diff", "apply"] * len(titles))


def section_lines(section: Section) -> Iterator[str]:
    yield ""
    yield f"{title(section)}; {section.origin}"
    memcmp = {name: Measure(0, taken) for name, taken in section.memcmp_seconds.items()}
    yield _line("memcmp", ("", "", ""), _times(section, memcmp))
    if section.floor_bytes is not None:
        yield _line("entropy floor", _sizes(section, section.floor_bytes), [])
    for method, measures in section.methods.items():
        yield _line(LABELS[method], _sizes(section, measures[ONE].bytes), _times(section, measures))
    if section.kind == "anchors" and "zipnn" not in section.methods:
        yield "  ZipNN is not installed"
    for one, other, label in _COMPARISONS:
        if one in section.methods and other in section.methods:
            yield _comparison(section, label, section.methods[one], section.methods[other])


def title(section: Section) -> str:
    what = "anchors" if section.kind == "anchors" else f"{100 * section.share_changed:.3g}% changed"
    size = _size(section.dense_bytes)
    if section.copies > 1:
        size += f" ({_size(section.dense_bytes / section.copies)} repeated {section.copies} times)"
    return f"{section.dtype}, {what}, {size}"


def _size(count: float) -> str:
    return f"{count / 1e9:.3g} GB" if count >= 999.5e6 else f"{count / 1e6:.3g} MB"


def _line(label: str, sizes: tuple[str, str, str], cells: list[str]) -> str:
    fixed = f"  {label:<26}{sizes[0]:>8}{sizes[1]:>9}{sizes[2]:>8}"
    return (fixed + "".join(f"{cell:>{_CELL}}" for cell in cells)).rstrip()


def _sizes(section: Section, size: float) -> tuple[str, str, str]:
    smaller = _multiple(section.dense_bytes / size) if size else ""
    over_floor = f"{size / section.floor_bytes:.3f}" if section.floor_bytes else ""
    return f"{size / 1e6:.3f}", smaller, over_floor


def _multiple(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def _settings(section: Section) -> tuple[str, ...]:
    """AVX2 has columns of its own only beside AVX-512."""
    return (ONE, AVX2, ALL) if AVX2 in section.memcmp_seconds else (ONE, ALL)


def _both_ways(measure: Measure | None) -> tuple[float | None, float | None]:
    return (measure.diff_seconds, measure.apply_seconds) if measure else (None, None)


def _times(section: Section, measures: dict[str, Measure]) -> list[str]:
    cells = []
    for setting in _settings(section):
        pairs = zip(_both_ways(measures.get(setting)), _both_ways(measures[ONE]), strict=True)
        for taken, alone in pairs:
            if taken is None or alone is None:
                cells.append("")
                continue
            ratio = alone / taken if setting == ALL else taken / section.memcmp_seconds[setting]
            cells.append(f"{1000 * taken:.0f} {_multiple(ratio):>5}")
    return cells


def _comparison(
    section: Section, label: str, ones: dict[str, Measure], others: dict[str, Measure]
) -> str:
    cells = [
        f"{one / other:.2f} " if one and other else ""
        for setting in _settings(section)
        for one, other in zip(
            _both_ways(ones.get(setting)), _both_ways(others.get(setting)), strict=True
        )
    ]
    size = f"{ones[ONE].bytes / others[ONE].bytes:.4f}" if others[ONE].bytes else ""
    return _line(label, (size, "", ""), cells)
