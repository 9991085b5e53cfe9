"""Typed access to a JSON object, whose errors name the file, the line and the key."""

import math
from dataclasses import dataclass
from typing import Any

from pulse_rl._errors import CorruptError

_LARGEST = 1e100  # Beyond this an axis overflows.


@dataclass(frozen=True)
class Fields:
    place: str  # Such as "run.json, line 1".
    values: dict[str, Any]
    path: str = ""  # Such as "steps[3].".

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def number(self, key: str) -> float:
        """NaN stands for null, which is how JSON spells it, and for the infinities."""
        value = self._typed(key, "a number", int, float, type(None))
        return math.nan if value is None or abs(value) > _LARGEST else float(value)

    def whole(self, key: str) -> int:
        if not self.number(key).is_integer():
            raise self._error(key, "a whole number")
        return int(self.number(key))

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, "true or false", bool))

    def text(self, key: str) -> str:
        return str(self._typed(key, "text", str))

    def texts(self, key: str) -> list[str]:
        return [str(item) for item in self._typed(key, "a list", list)]

    def child(self, key: str) -> "Fields":
        return Fields(self.place, self._typed(key, "an object", dict), f"{self.path}{key}.")

    def children(self, key: str) -> list["Fields"]:
        items = {f"{key}[{n}]": item for n, item in enumerate(self._typed(key, "a list", list))}
        return list(map(Fields(self.place, items, self.path).child, items))

    def _typed(self, key: str, what: str, *kinds: type) -> Any:
        if key not in self.values:
            raise CorruptError(f"{self.place}: {self.path}{key} is missing")
        if type(self.values[key]) not in kinds:
            raise self._error(key, what)
        return self.values[key]

    def _error(self, key: str, what: str) -> CorruptError:
        value = self.values[key]
        return CorruptError(f"{self.place}: {self.path}{key} must be {what}, not {value!r:.40}")
