"""The JSON files in the trainer's state. Each holds one dataclass, after its format's number."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pulse_rl._errors import CorruptError, UnsupportedError
from pulse_rl._rl.files import replace_text
from pulse_rl._rl.roles.parsing import parse

_FORMAT = 1
_T = TypeVar("_T")


def read_state_file(file: Path, kind: type[_T]) -> _T | None:
    try:
        plain = json.loads(file.read_bytes())
        if isinstance(plain, dict) and plain.get("format", _FORMAT) != _FORMAT:
            raise UnsupportedError(f"{file} has format {plain['format']}; upgrade pulse-rl")
        return parse(kind, plain)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise CorruptError(f"{file} is damaged: {error}") from None


def write_state_file(file: Path, value: Any) -> None:
    replace_text(file, json.dumps({"format": _FORMAT, **asdict(value)}))
