"""Reads a model's settings and the shapes of its tensors from its folder."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

from pulse_rl._errors import CorruptError, UnsupportedError

Shapes: TypeAlias = dict[str, list[int]]

_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


def find_model(model: str) -> Path | None:
    """The folder of what a server calls its model: a path, or a name in the Hugging Face cache."""
    setting = os.environ.get
    home = setting("HF_HOME") or Path(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    cache = Path(hub).expanduser()
    snapshots = (cache / f"models--{model.replace('/', '--')}" / "snapshots").glob("*")
    # A later revision may have been fetched only for its config or tokenizer.
    ranked = sorted(snapshots, key=lambda s: (any(s.glob("*.safetensors")), s.stat().st_mtime))
    folders = [Path(model), *reversed(ranked)]
    return next((each for each in folders if os.access(each / "config.json", os.R_OK)), None)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise CorruptError(f"{file} is not a JSON object: {error}") from None


def read_shapes(folder: Path) -> Shapes:
    """Of the tensors in the files that an engine would load."""
    if (index := folder / "model.safetensors.index.json").exists():
        files = {folder / name for name in read_json(index).get("weight_map", {}).values()}
    else:
        # Mistral's repositories hold the weights a second time, under other names.
        files = set(folder.glob("*.safetensors")) - set(folder.glob("consolidated*"))
    return {name: shape for file in sorted(files) for name, shape in _file_shapes(file).items()}


def _file_shapes(file: Path) -> Shapes:
    with file.open("rb") as content:
        text = content.read(min(int.from_bytes(content.read(8), "little"), _MAX_HEADER_BYTES))
    try:
        entries = json.loads(text).items()
        return {name: entry["shape"] for name, entry in entries if name != "__metadata__"}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CorruptError(f"{file} is not a safetensors file") from None


def is_adapter(file_names: Collection[str]) -> bool:
    return "adapter_config.json" in file_names and "config.json" not in file_names


def refuse_adapter(file_names: Collection[str]) -> None:
    if is_adapter(file_names):
        raise UnsupportedError(
            "the stream holds a PEFT adapter, which cannot replace a server's weights; serve it "
            "with --adapter NAME, or publish with merge_adapters=True"
        )
