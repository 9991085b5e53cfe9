"""Finds, imports and hashes the code that a `MODULE:NAME` setting names, on this machine's disk."""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_INSTALLED = ("site-packages", "dist-packages")


def located(name: str, folder: Path) -> str:
    """If the module is a file in `folder`, the same name with that file's absolute path."""
    module, colon, attribute = name.rpartition(":")
    file = folder / Path(module if module.endswith(".py") else f"{module}.py").expanduser()
    return f"{file.absolute()}:{attribute}" if colon and os.path.isfile(file) else name  # noqa: PTH113


def import_named(name: str, folder: Path) -> tuple[Any, str]:
    """Returns the object, and a hash of its source. It changes `sys.path` for good."""
    place, _, attribute = located(name, folder).rpartition(":")
    if place.endswith(".py"):
        module = _import_file(folder / place)
    else:
        sys.path.insert(0, str(folder))
        module = importlib.import_module(place)
    found = functools.reduce(getattr, attribute.split("."), module)
    hashes = sorted(_source_sha256(file) for file in _own_files(module))
    return found, hashlib.sha256(" ".join([attribute, *hashes]).encode()).hexdigest()


def _import_file(file: Path) -> ModuleType:
    sys.path.insert(0, str(file.parent))
    name = f"user_{file.stem}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _own_files(module: ModuleType) -> set[Path]:
    """Its file, and those that it has imported from its package or from beside it."""
    root, package = _root(module), module.__name__.partition(".")[0]
    files = set()
    for name, other in list(sys.modules.items()):
        top = name.partition(".")[0]
        if root is None or top == "pulse_rl" or _root(other) != root:
            continue
        if top == package or root.name not in _INSTALLED:
            files.add(Path(vars(other)["__file__"]))
    return files


def _root(module: ModuleType) -> Path | None:
    """The entry of the path in which a module's source was found."""
    names = getattr(module, "__dict__", {})  # Some packages import at any other access.
    file = names.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py"):
        return None
    depth = names.get("__name__", "").count(".") + file.endswith("__init__.py")
    parents = Path(file).parents
    return parents[depth] if depth < len(parents) else None


def _source_sha256(file: Path) -> str:
    """The same with any line endings, and with or without a byte-order mark."""
    return hashlib.sha256(importlib.util.decode_source(file.read_bytes()).encode()).hexdigest()
