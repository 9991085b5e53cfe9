"""The files that travel with the weights."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from pulse_rl._arrays.dtypes import library_dtype
from pulse_rl._errors import InvalidArgumentError, NotFoundError
from pulse_rl._records import PathLike


class Saveable(Protocol):
    """A tokenizer, a processor or a configuration of transformers."""

    def save_pretrained(self, folder: str, /) -> Any: ...


_FileSource: TypeAlias = PathLike | Saveable | Mapping[str, bytes | PathLike]
Files: TypeAlias = _FileSource | Iterable[_FileSource]

_SUFFIXES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")
# These describe other weights, or training.
_LEFT_OUT = (".index.json", "trainer_state.json")


def read_files(files: Files) -> dict[str, bytes]:
    if isinstance(files, str | os.PathLike):
        path = Path(files)
        return _read_folder(path) if path.is_dir() else {path.name: _read(path)}
    if hasattr(files, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            files.save_pretrained(folder)
            return _read_folder(Path(folder))
    if isinstance(files, Mapping):
        return {
            name: content if isinstance(content, bytes) else _read(Path(content))
            for name, content in files.items()
        }
    if not isinstance(files, Iterable):
        raise InvalidArgumentError(f"cannot take side files from a {type(files).__name__}")
    return {name: content for source in files for name, content in read_files(source).items()}


def transformers_files(model: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes beside the weights, without its changes to the model."""
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    files = {}
    if getattr(model, "_auto_class", None) is not None:
        from transformers.dynamic_module_utils import custom_object_save

        with tempfile.TemporaryDirectory() as folder:
            custom_object_save(model, folder, config=config)
            custom_object_save(model.config, folder, config=config)
            files = _read_folder(Path(folder))
    files["config.json"] = _json(config)
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string().encode()
    return files


def edit_config(
    files: dict[str, bytes], dtype: str | None, entries: Mapping[str, Any]
) -> dict[str, bytes]:
    """Makes config.json tell the truth about the weights. One that does is kept byte for byte."""
    if not entries and (dtype is None or "config.json" not in files):
        return files
    try:
        original = json.loads(files.get("config.json", b"{}"))
    except ValueError as error:
        raise InvalidArgumentError(f"config.json is not JSON: {error}") from None
    if not isinstance(original, dict):
        raise InvalidArgumentError("config.json does not hold a JSON object")
    config = original if dtype is None else _with_dtype(original, str(library_dtype(dtype)))
    config = config | dict(entries)
    return files if config == original else files | {"config.json": _json(config)}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Sets it in a model's configuration and those of its parts."""
    edited = {
        key: _with_dtype(value, dtype) if isinstance(value, dict) else value
        for key, value in config.items()
    }
    if "model_type" in config:
        keys = [key for key in ("dtype", "torch_dtype") if key in config]
        edited.update(dict.fromkeys(keys or ["dtype"], dtype))
    return edited


def _json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2, sort_keys=True)}\n".encode()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise NotFoundError(f"there is no side file or folder {path}") from None


def _read_folder(folder: Path) -> dict[str, bytes]:
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    return {
        path.relative_to(folder).as_posix(): _read(path)
        for path in paths
        if path.is_file()
        and path.name.endswith(_SUFFIXES)
        and not path.name.endswith(_LEFT_OUT)
        and not path.name.startswith(".")
    }
