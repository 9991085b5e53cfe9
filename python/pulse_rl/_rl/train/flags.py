"""Command-line flags, made from the fields of settings."""

import argparse
from dataclasses import Field, fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pulse_rl._rl.settings import Settings

_PLACEHOLDERS = {"model": "MODEL", "data": "SOURCE", "publish": "STREAM", "key": "FILE"}
_PLACEHOLDERS |= {"store": "STORE", "trust": "DIR"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, title: str, settings: type[Settings]) -> None:
    """A flag that is not given stays out of the namespace, so that a resumed run can fill it in."""
    group = parser.add_argument_group(title)
    for spec in fields(settings):
        group.add_argument(
            flag(spec.name), default=argparse.SUPPRESS, help=_help(spec), **_reading(spec)
        )


def spell(value: Any) -> str:
    """As it is typed after its flag."""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _help(spec: Field[Any]) -> str:
    shown = spec.default is not None and not isinstance(spec.default, bool)
    return str(spec.metadata["summary"]) + (f" (default: {spell(spec.default)})" if shown else "")


def _reading(spec: Field[Any]) -> dict[str, Any]:
    kind: Any = spec.type
    if get_origin(kind) in (UnionType, Union):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is tuple:
        return {"type": _two_numbers, "metavar": "X,Y"}
    placeholder = _PLACEHOLDERS.get(spec.name, {int: "N", float: "X"}.get(kind, "NAME"))
    return {"type": kind, "metavar": placeholder}


def _two_numbers(text: str) -> tuple[float, float]:
    try:
        first, second = map(float, text.strip("()[] ").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two numbers and a comma, such as 0.9,0.99"
        ) from None
    return first, second
