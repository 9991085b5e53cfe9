"""Numbers as text. The same function labels an axis and fills a table."""

import math
from collections.abc import Callable

Unit = Callable[[float], str]


def plain(value: float) -> str:
    if not math.isfinite(value):
        return "-"
    if 999.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        digits, _, exponent = f"{value:.2e}".partition("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{value + 0.0:.3g}"


def share(value: float) -> str:
    """Never rounded to all or none."""
    if 0.9999 < value < 1:
        return ">99.99%"
    if 0 < value < 0.0001:
        return "<0.01%"
    return f"{value:.2%}" if math.isfinite(value) else "-"


def _scaled(*names: str) -> Unit:
    def text(value: float) -> str:
        power = 0
        while abs(value) >= 999.5 and power + 1 < len(names):
            value, power = value / 1000, power + 1
        return plain(value) + names[power] if math.isfinite(value) else "-"

    return text


count = _scaled("", "k", "M", "B", "T")
size = _scaled(" B", " kB", " MB", " GB", " TB", " PB", " EB")
rate = _scaled(" bit/s", " kbit/s", " Mbit/s", " Gbit/s", " Tbit/s")


def seconds(value: float) -> str:
    if value >= 7200:
        return f"{plain(value / 3600)} h"
    if 0 < value < 1:
        return f"{plain(value * 1000)} ms"
    return f"{plain(value)} s" if math.isfinite(value) else "-"


def times(value: float) -> str:
    return f"{plain(value)}×" if math.isfinite(value) else "-"


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
