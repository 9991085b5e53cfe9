"""Where each object lies in the bucket. The stream is under `weights/`."""

import re
from typing import NamedTuple

WINDOWS = "windows/"
_WINDOW = re.compile(r"windows/([0-9]{12})\.json")
_SLOT = re.compile(r"validators/[0-9a-f]{64}/(?:verdicts|accepted)/([0-9]{12})/([0-9a-f]{64})\b.*")


class Slot(NamedTuple):
    """The place of one upload: each worker has one in each window."""

    window: int
    worker: str


def window(number: int) -> str:
    return f"{WINDOWS}{number:012}.json"


def upload(slot: Slot) -> str:
    return f"workers/{slot.worker}/{slot.window:012}"


def validator(key: str) -> str:
    return f"validators/{key}/"


def verdicts(key: str, number: int | None = None) -> str:
    return f"{validator(key)}verdicts/" + ("" if number is None else f"{number:012}/")


def verdict(key: str, slot: Slot) -> str:
    return f"{verdicts(key, slot.window)}{slot.worker}.json"


def accepted(key: str, slot: Slot, sha256: str) -> str:
    return f"{validator(key)}accepted/{slot.window:012}/{slot.worker}-{sha256}"


def scores(key: str) -> str:
    return f"{validator(key)}scores.json"


def window_numbers(keys: list[str]) -> list[int]:
    return sorted(int(found[1]) for key in keys if (found := _WINDOW.fullmatch(key)))


def slot_of(key: str) -> Slot | None:
    """That of a verdict, or of a validator's copy of an upload."""
    found = _SLOT.fullmatch(key)
    return Slot(int(found[1]), found[2]) if found else None
