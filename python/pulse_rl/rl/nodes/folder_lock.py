"""Keeps two processes out of one folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_rl.errors import FencedError


@contextmanager
def lock_folder(folder: Path, user: str) -> Iterator[Path]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FencedError(f"another {user} is already running in {folder}") from None
        yield folder
