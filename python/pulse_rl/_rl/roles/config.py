"""Reads the roles' TOML file, and the keys that it names."""

import difflib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from pulse_rl import _core
from pulse_rl._errors import InvalidArgumentError, PulseError
from pulse_rl._rl.roles.parsing import parse
from pulse_rl._rl.roles.settings import NamedModel, RunSettings
from pulse_rl._rl.roles.windows import Rules
from pulse_rl._rl.settings import LoraSettings, SettingError, TaskSettings, check_choice
from pulse_rl._rl.tasks import Task, load_task

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Config:
    """A file's settings. Its relative paths start at the file's folder."""

    file: Path
    settings: RunSettings
    written: dict[str, Any]  # As the file has it, without defaults.

    def path(self, text: str) -> Path:
        return self.file.absolute().parent / Path(text).expanduser()

    def location(self, text: str) -> str:
        return text.rstrip("/") if "://" in text else str(self.path(text))

    @property
    def bucket(self) -> str:
        return self.location(self.settings.bucket)

    @property
    def stream(self) -> str:
        return f"{self.bucket}/weights"

    @property
    def trainer_key_file(self) -> Path:
        return self.path(self.settings.keys.trainer)

    @property
    def trainer_state(self) -> Path:
        return self.path(self.settings.state) / "trainer"

    def model_name_or_path(self) -> str:
        return self._path_or_name(self.settings.model.name)

    @property
    def task_name(self) -> str:
        """As the rules give it. Each machine may keep a user's code in a different place."""
        return "custom" if ":" in self.settings.task.task else self.settings.task.task

    def load_task(self, scoring: bool = True) -> Task:
        task = self.settings.task
        with self.naming_keys():
            task = replace(task, data=task.data and self._path_or_name(task.data))
            return load_task(task, self.file.parent, scoring)

    def check_task(self, task: Task, rules: Rules) -> None:
        """Raises unless `task` has the trainer's problems."""
        if rules.task != self.task_name:
            raise self.mistake(
                "task.task", f"is {self.task_name!r}, and the trainer's is {rules.task!r}"
            )
        if rules.task_sha256 != task.sha256():
            raise self.mistake(
                "[task]",
                f"gives other problems ({len(task.train)} to train on) than the trainer has "
                f"({rules.problems}); compare task.data, its contents and task.validation_size",
            )

    def public_keys(self, role: str) -> tuple[str, ...]:
        """Those under `keys.ROLE`, in hex and sorted. A folder stands for its `.pub` files."""
        return tuple(
            sorted({key for file in self.key_files(role) for key in self.keys_in(role, file)})
        )

    def key_files(self, role: str) -> list[Path]:
        named = getattr(self.settings.keys, role)
        files = []
        for path in map(self.path, (named,) if isinstance(named, str) else named):
            if not path.exists():
                raise self.mistake(f"keys.{role}", f"names {path}, which does not exist")
            files += sorted(path.glob("[!.]*.pub")) if path.is_dir() else [path]
        return files

    def keys_in(self, role: str, file: Path) -> list[str]:
        try:
            return _core.public_keys(file)
        except PulseError as error:
            raise self.mistake(f"keys.{role}", f"has a bad file: {error}") from None

    def mistake(self, key: str, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.file}: {key} {problem}")

    @contextmanager
    def naming_keys(self) -> Iterator[None]:
        """Adds the file and the table to the error of a setting that fails only when it is used."""
        try:
            yield
        except SettingError as error:
            tables = {"task": TaskSettings, "model": NamedModel, "lora": LoraSettings}
            for table, kind in tables.items():
                if error.name in (spec.name for spec in fields(kind)):
                    raise self.mistake(f"{table}.{error.name}", error.problem) from None
            raise

    def _path_or_name(self, text: str) -> str:
        return str(self.path(text)) if self.path(text).exists() else text


def matching_key(start: str, keys: Iterable[str]) -> str:
    """The one worker whose key starts so."""
    found = {key for key in keys if key.startswith(start.lower())}
    if len(found) != 1:
        raise InvalidArgumentError(f"{len(found)} workers have a key that starts with {start!r}")
    return found.pop()


def load_config(file: Path) -> Config:
    written = read_toml(file)
    try:
        return Config(file, parse_settings(written), written)
    except SettingError as error:
        raise InvalidArgumentError(f"{file}: {error}") from None


def parse_settings(tables: dict[str, Any]) -> RunSettings:
    _check_keys(RunSettings, tables, "")
    return parse(RunSettings, tables)


def _check_keys(kind: Any, table: dict[str, Any], prefix: str) -> None:
    """For a mistyped key or choice, says what was probably meant, which `parse` cannot."""
    known = {spec.name: spec for spec in fields(kind)}
    for name, value in table.items():
        if prefix + name in ("validator.sample", "validator.probation"):
            raise SettingError(prefix + name, "must be deleted: validators now check every group")
        if name not in known:
            raise SettingError(prefix + name, f"is not a known key; {_hint(name, list(known))}")
        check_choice(known[name], value, prefix)
        if type(value) is int and abs(value) >= 2**63:
            raise SettingError(prefix + name, "does not fit in 64 bits")
        if is_dataclass(known[name].type):
            if not isinstance(value, dict):
                raise SettingError(prefix + name, f"must be a table, not {value!r:.40}")
            _check_keys(known[name].type, value, f"{prefix}{name}.")


def _hint(name: str, known: list[str]) -> str:
    tables = {spec.name: spec.type for spec in fields(RunSettings)}
    if name in tables:
        return "it belongs above every table"
    elsewhere = [
        f"{table}.{name}"
        for table, kind in tables.items()
        if is_dataclass(kind) and name in (spec.name for spec in fields(kind))
    ]
    close = elsewhere or difflib.get_close_matches(name, known, 1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"


def read_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InvalidArgumentError(f"{file} is over 1 MiB, so it is not a run's TOML file")
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        # The parser says only where; the line itself shows the key.
        number = str(error).rpartition("(at line ")[2].partition(",")[0]
        line = lines[int(number) - 1] if number.isdigit() else lines[-1]
        raise InvalidArgumentError(f"{file} is not TOML: {error}: {line.strip()!r}") from None
    except (RecursionError, ValueError):
        raise InvalidArgumentError(f"{file} has a value that is too deep or too long") from None


def parse_value(text: str) -> Any:
    """A TOML value, for a flag. Text needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (RecursionError, ValueError):
        return text
