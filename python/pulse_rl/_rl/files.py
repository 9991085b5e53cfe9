"""A run's local files, kept safe from a crash and from a second process."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pulse_rl._errors import FencedError


@contextmanager
def lock_folder(folder: Path, rival: str) -> Iterator[None]:
    """Held until the process ends, however it does. If it is taken, `rival` starts the error."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FencedError(f"{rival} in {folder}") from None
        yield


def replace_text(file: Path, text: str) -> None:
    """A crash leaves the old text or the new."""
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(text, "utf-8")
    sync(partial)
    partial.replace(file)
    sync(file.parent)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
