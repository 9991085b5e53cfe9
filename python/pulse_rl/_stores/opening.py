"""Finds the store for a location: one of this process, or one that a package provides."""

import functools
import importlib.metadata
from collections.abc import Callable

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._stores.calls import call, explain
from pulse_rl._stores.store import Store, checked_url, named

_ENTRY_POINTS = "pulse_rl.stores"


def open_location(location: str) -> tuple[Callable[..., tuple[str, object]], str, str]:
    """For the extension: the store's caller, its URL, and the location's prefix within it."""
    root, prefix = location.rstrip("/"), ""
    while "://" in root:
        if (store := named(root)) is not None:
            break
        root, _, last = root.rpartition("/")
        prefix = f"{last}/{prefix}"
    else:
        store, prefix = _open_installed(location), ""
    return functools.partial(call, store), checked_url(store), prefix


def _open_installed(location: str) -> Store:
    numbered, _, place = location.partition("://")
    scheme = numbered.lower().partition("+")[0]
    installed = importlib.metadata.entry_points(group=_ENTRY_POINTS, name=scheme)
    if not installed:
        raise InvalidArgumentError(
            f"{scheme + '://'!r} locations are not supported; use a folder, s3://, gs://, "
            "hf://buckets/ or https://, or a pulse_rl.Store. For another process to open that "
            f"store, its package needs the entry point {scheme!r} in the group {_ENTRY_POINTS}"
        )
    entry = next(iter(installed))
    try:
        store = entry.load()(f"{scheme}://{place}")
    except Exception as error:
        raise InvalidArgumentError(explain(entry.value, error)) from None
    if not isinstance(store, Store):
        raise InvalidArgumentError(f"{entry.value} gave no pulse_rl.Store")
    return store
