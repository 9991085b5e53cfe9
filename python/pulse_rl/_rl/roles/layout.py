"""Where each object lies in the bucket. The stream is under `weights/`."""

import re
from typing import NamedTuple

WINDOWS = "windows/"
_WINDOW = re.compile(r"windows/([0-9]{12})\.json")
_VERDICT_OR_COPY = re.compile(
    r"validators/[0-9a-f]{64}/(?:verdicts|accepted|logprobs)/([0-9]{12})/([0-9a-f]{64})\b.*"
)


class UploadId(NamedTuple):
    """Each worker makes at most one upload in each window."""

    window: int
    worker: str


def window(number: int) -> str:
    return f"{WINDOWS}{number:012}.json"


def upload(upload_id: UploadId) -> str:
    return f"workers/{upload_id.worker}/{upload_id.window:012}"


def validator(key: str) -> str:
    return f"validators/{key}/"


def verdicts(key: str, number: int | None = None) -> str:
    return f"{validator(key)}verdicts/" + ("" if number is None else f"{number:012}/")


def verdict(key: str, upload_id: UploadId) -> str:
    return f"{verdicts(key, upload_id.window)}{upload_id.worker}.json"


def accepted(key: str, upload_id: UploadId, sha256: str) -> str:
    return f"{validator(key)}accepted/{upload_id.window:012}/{upload_id.worker}-{sha256}"


def logprobs(key: str, upload_id: UploadId, sha256: str) -> str:
    return f"{validator(key)}logprobs/{upload_id.window:012}/{upload_id.worker}-{sha256}"


def scores(key: str) -> str:
    return f"{validator(key)}scores.json"


def window_numbers(keys: list[str]) -> list[int]:
    return sorted(int(found[1]) for key in keys if (found := _WINDOW.fullmatch(key)))


def upload_id_of(key: str) -> UploadId | None:
    """The upload that an object of a validator's is about. None for any other key."""
    found = _VERDICT_OR_COPY.fullmatch(key)
    return UploadId(int(found[1]), found[2]) if found else None
