"""Reads the rows of a task from a JSON file or a Hugging Face data set."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from pulse_rl._errors import CorruptError, InvalidArgumentError, NotFoundError
from pulse_rl._json_file import read_json_values
from pulse_rl._rl.settings import SettingError, TaskSettings
from pulse_rl._task import Prompt, canonical_json

_DEEPEST = 64  # Lists and objects within each other, in one row.
_FILE_SUFFIXES = {".json", ".jsonl", ".ndjson", ".gz", ".parquet"}


@dataclass(frozen=True)
class Row:
    place: str  # Such as "math.jsonl, line 3".
    fields: dict[str, Any]

    def error(self, problem: str) -> CorruptError:
        return CorruptError(f"{self.place}: {problem}")

    def lacks(self, *names: str) -> CorruptError:
        wanted = " or ".join(map(repr, names))
        present = [repr(name) for name in self.fields if self._get(name) not in (None, "", [])]
        return self.error(f"needs {wanted}, and has {', '.join(present) or 'no fields'}")

    def text(self, *names: str) -> str:
        """The first of these fields that is not blank, or "". A number counts as its digits."""
        for name in names:
            value = self._get(name)
            if isinstance(value, int | float) and not isinstance(value, bool):
                value = f"{Decimal(repr(value)):f}"
            if value is not None and not isinstance(value, str):
                raise self.error(f"{name!r} must be text, not {value!r:.40}")
            if value and value.strip():
                return self._encodable(name, value).strip()
        return ""

    def texts(self, name: str) -> list[str]:
        """A list of strings, less the blank ones. One string counts as a list of one."""
        value = self._get(name)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.error(f"{name!r} must be a list of strings, not {value!r:.40}")
        return [self._encodable(name, item) for item in items if item.strip()]

    def prompt(self) -> Prompt:
        """Unlike `text`, it keeps the spaces at the ends, which a model sees."""
        self._check_depth()
        if self._get("prompt") in (None, "", []):
            raise self.lacks("prompt")
        try:
            return checked_prompt(self.fields["prompt"])
        except InvalidArgumentError as error:
            raise self.error(str(error)) from None

    def columns(self) -> dict[str, Any]:
        """Every field but the prompt."""
        return {name: self._get(name) for name in self.fields if name != "prompt"}

    def _check_depth(self) -> None:
        level: list[Any] = [self.fields]
        for _ in range(_DEEPEST):
            inner = (one.values() if isinstance(one, dict) else one for one in level)
            if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
                return
        raise self.error(f"it is nested more than {_DEEPEST} deep")

    def _get(self, name: str) -> Any:
        value = self.fields.get(name)
        return None if isinstance(value, float) and math.isnan(value) else value  # pandas' gaps.

    def _encodable(self, name: str, text: str) -> str:
        """JSON can spell half a character, on which a tokenizer would fail in mid-run."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(f"{name!r} holds half a character, {text[error.start]!a}") from None
        return text.replace("\r\n", "\n")


def checked_prompt(value: Any) -> Prompt:
    def is_message(one: Any) -> bool:
        return isinstance(one, dict) and all(
            isinstance(one.get(k), str) for k in ("role", "content")
        )

    is_chat = isinstance(value, list | tuple) and value and all(map(is_message, value))
    if not is_chat and not (isinstance(value, str) and value.strip()):
        raise InvalidArgumentError(
            "a prompt must be text, or a list of messages that each have a 'role' and a 'content' "
            f"of text, not {value!r:.60}"
        )
    try:
        canonical_json(value).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InvalidArgumentError(f"a prompt holds half a character, {half!a}") from None
    return list(map(dict, value)) if is_chat else str(value)


def read_rows(settings: TaskSettings) -> list[Row]:
    """Returns at least one."""
    if not settings.data:
        raise SettingError("data", f"is needed for the task {settings.task}")
    path = Path(settings.data).expanduser()
    is_path = path.suffix in _FILE_SUFFIXES or settings.data.startswith(("/", ".", "~"))
    if is_path and not path.exists():
        raise NotFoundError(f"there is no file or folder {path}")
    if path.exists() and not path.is_dir() and path.suffix != ".parquet":
        for name in ("data_config", "data_split"):
            if getattr(settings, name) is not None:
                raise SettingError(name, f"is for data sets, and {path} is a single file")
        rows = list(_file_rows(path))
    else:
        location = str(path) if path.exists() else settings.data
        configs = [name.strip() or None for name in (settings.data_config or "").split(",")]
        split = settings.data_split or "train"
        rows = [row for name in configs for row in _data_set_rows(location, name, split)]
    if not rows:
        raise CorruptError(f"{settings.data} holds no problems")
    return rows


def _file_rows(path: Path) -> Iterator[Row]:
    for line, value in read_json_values(path):
        if isinstance(value, list):
            items = [
                (f"item {n} of the list on line {line}", item) for n, item in enumerate(value, 1)
            ]
        else:
            items = [(f"line {line}", value)]
        for place, item in items:
            if not isinstance(item, dict):
                raise CorruptError(f"{path}, {place}: must be a JSON object, not {item!r:.40}")
            yield Row(f"{path}, {place}", item)


def _data_set_rows(location: str, config: str | None, split: str) -> list[Row]:
    import datasets

    name = location if config is None else f"{location} ({config})"
    path = Path(location)
    is_saved = any((path / mark).is_file() for mark in ("dataset_dict.json", "state.json"))
    if config is not None and (is_saved or path.is_file()):
        raise SettingError("data_config", f"is {config}, but {location} has no configurations")
    try:
        if is_saved:
            saved = datasets.load_from_disk(location)
            splits = saved if isinstance(saved, dict) else {"train": saved}
        elif path.is_file():
            splits = datasets.load_dataset("parquet", data_files=location)
        else:
            splits = datasets.load_dataset(location, config)
    except Exception as error:  # The library's errors share no base class.
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise InvalidArgumentError(f"cannot load the data set {name}: {error}{cause}") from error
    rows = []
    for part in map(str.strip, split.split("+")):
        if part not in splits:
            known = ", ".join(map(str, splits))
            raise SettingError("data_split", f"names {part!r}, but {name} has only {known}")
        items = enumerate(splits[part].to_list())
        rows += [Row(f"{name}, split {part}, index {n}", item) for n, item in items]
    return rows
