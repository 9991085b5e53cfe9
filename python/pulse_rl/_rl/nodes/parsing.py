"""Builds dataclasses from parsed TOML or JSON, checking every value against its field's type."""

import difflib
import reprlib
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

from pulse_rl._rl.settings import SettingError

_T = TypeVar("_T")
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def parse(kind: type[_T], table: object, *, strict: bool) -> _T:
    """Raises SettingError under the value's dotted key. `strict` also refuses unknown keys."""
    built: _T = _convert(kind, table, "", kind if strict else None)
    return built


def _convert(kind: Any, value: Any, key: str, root: Any) -> Any:
    """`root` is the outermost class, or None to allow unknown keys."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        if value is None and NoneType in inner:
            return None
        chosen = next((one for one in inner if _fits(one, value)), inner[0])
        return _convert(chosen, value, key, root)
    if not _fits(kind, value):
        raise SettingError(key, f"must be {_describe(kind)}, not {reprlib.repr(value)}")
    if is_dataclass(kind):
        return _build(kind, value, f"{key}." if key else "", root)
    if origin is dict:
        return {name: _convert(inner[1], v, f"{key}.{name}", root) for name, v in value.items()}
    if origin is tuple:
        return tuple(_convert(inner[0], v, f"{key}[{i}]", root) for i, v in enumerate(value))
    return float(value) if kind is float else value


def _fits(kind: Any, value: object) -> bool:
    origin, inner = get_origin(kind), get_args(kind)
    if is_dataclass(kind) or origin is dict:
        return isinstance(value, dict)
    if origin is tuple:
        return isinstance(value, list) and (inner[-1] is ... or len(value) == len(inner))
    if origin is Literal:
        return value in inner
    if type(value) is int:
        return kind in (int, float) and abs(value) < 2**63
    return type(value) is kind


def _describe(kind: Any) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is tuple:
        return "a list" if inner[-1] is ... else f"a list of {len(inner)}"
    if origin is Literal:
        return f"one of {', '.join(inner)}"
    return _NAMES.get(kind, "a table")


def _build(kind: Any, table: dict[str, Any], prefix: str, root: Any) -> Any:
    known = {spec.name: spec for spec in fields(kind)}
    if root is not None:
        for name in sorted(table.keys() - known.keys()):
            raise SettingError(prefix + name, f"is not a known key{_hint(name, list(known), root)}")
    values = {}
    for name, spec in known.items():
        if name in table:
            values[name] = _convert(spec.type, table[name], prefix + name, root)
        elif spec.default is MISSING and spec.default_factory is MISSING:
            raise SettingError(prefix + name, "is missing")
    try:
        return kind(**values)
    except SettingError as error:
        raise SettingError(prefix + error.name, error.problem) from None


def _hint(name: str, known: list[str], root: Any) -> str:
    tables = {spec.name: spec.type for spec in fields(root)}
    if name in tables:
        return "; it belongs above every table"
    homes = [
        f"{table}.{name}"
        for table, kind in tables.items()
        if is_dataclass(kind) and name in (spec.name for spec in fields(kind))
    ]
    close = homes or difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else f"; the keys here are {', '.join(known)}"
