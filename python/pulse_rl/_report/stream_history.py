"""Reads a stream's history, and counts each tensor's changes over its last versions."""

import logging
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulse_rl import _core
from pulse_rl._errors import WrongBaseError
from pulse_rl._fleet import StreamStatus, status
from pulse_rl._options import open_stream
from pulse_rl._receive.subscriber import Subscriber
from pulse_rl._records import SparseChange, VersionInfo
from pulse_rl._report import units

DEFAULT_VERSIONS = 20
# Counting needs the weights, so a larger model is downloaded only on request.
_LARGEST_BY_DEFAULT = 4e9

_logger = logging.getLogger("pulse_rl")


@dataclass
class TensorChanges:
    """By tensor, sums over the patches of the versions from `first` to `last`."""

    first: int
    last: int
    changed: Counter[str] = field(default_factory=Counter)
    elements: Counter[str] = field(default_factory=Counter)


@dataclass
class StreamHistory:
    label: str
    versions: list[VersionInfo]
    anchor_bytes: dict[int, int]  # By version, for those that are also stored as patches.
    status: StreamStatus
    changes: TensorChanges | None
    why_no_changes: str  # What the reader can do to see them, if anything.


def is_stream(name: str) -> bool:
    return "://" in name or Path(name, "versions/000000000000.json").is_file()


def read_history(location: str, label: str, counted: int | None, seed: str | None) -> StreamHistory:
    """`counted` is the number of versions whose changes are counted, or None for the default."""
    now = status(location)
    entries = _core.read_log(open_stream(location), [], None)
    versions = [VersionInfo(**fields) for fields, _ in entries]
    anchors = {
        info.version: size
        for info, (_, size) in zip(versions, entries, strict=True)
        if size is not None and not info.full
    }
    newest = versions[-1]
    start = max(
        newest.version - (DEFAULT_VERSIONS if counted is None else counted), now.oldest_kept
    )
    changes, why_not = None, ""
    dense = units.size(newest.dense_bytes)
    if counted is None and newest.dense_bytes > _LARGEST_BY_DEFAULT:
        why_not = (
            f"To see where the model changes, add --changes {DEFAULT_VERSIONS}. That downloads the "
            f"weights, and holds {dense} in memory."
        )
    elif start < newest.version:
        _logger.info("counting changes, which takes %s of weights", dense)
        try:
            changes = _count_changes(location, start, newest.version, seed)
        except WrongBaseError:
            if counted is not None or seed is not None:
                raise
            why_not = f"To see where the model changes, give its base, {newest.base}, as --seed."
    return StreamHistory(label, versions, anchors, now, changes, why_not)


def _count_changes(location: str, start: int, last: int, seed: str | None) -> TensorChanges:
    counts = TensorChanges(start + 1, last)
    with (
        tempfile.TemporaryDirectory() as mirror,
        Subscriber(location, mirror=mirror, seed=seed) as subscriber,
    ):
        patience = _core.store_patience()
        with subscriber.stage(version=start, timeout=patience) as update:
            held = {name: _bits(tensor) for name, tensor in update.tensors(framework="numpy")}
        for version in range(start + 1, last + 1):
            with subscriber.stage(version=version, timeout=patience) as update:
                for change in update.changes(framework="numpy"):
                    if isinstance(change, SparseChange):
                        held[change.name][change.indices] = _bits(change.values)
                        counts.changed[change.name] += len(change.indices)
                        continue
                    old, new = held.get(change.name), _bits(change.tensor)
                    is_new = old is None or (old.shape, old.dtype) != (new.shape, new.dtype)
                    differing = new.size if is_new else int(np.count_nonzero(old != new))
                    counts.changed[change.name] += differing
                    held[change.name] = new
                counts.elements.update({info.name: held[info.name].size for info in update.layout})
    return counts


def _bits(tensor: NDArray[Any]) -> NDArray[Any]:
    """As flat integers, under which -0 differs from 0 and a NaN equals itself."""
    return tensor.reshape(-1).view(f"u{tensor.itemsize}")
