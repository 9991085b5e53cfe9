"""Publishes the folder that a trainer completed last."""

import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pulse_rl._errors import CorruptError, NotFoundError, PulseError
from pulse_rl._publish.publisher import Publisher
from pulse_rl._records import PathLike, VersionInfo
from pulse_rl._streams import log
from pulse_rl.integrations._relay.folders import StepFolders


class _Saved(NamedTuple):
    """A complete folder as it was at one look. The one that was marked later is the greater."""

    marked_ns: int
    step: int
    path: Path
    files: frozenset[tuple[str, int, int]]  # Each one's name, size and time.

    @property
    def has_newer_weights(self) -> bool:
        """As when a trainer saves a step again, and has left the old marker in place."""
        times = (ns for name, _, ns in self.files if name.endswith(".safetensors"))
        return max(times, default=0) > self.marked_ns


class UnloadableError(CorruptError):
    """A folder cannot be published as it is, though the trainer may yet finish or replace it."""


class FolderSender:
    """The last folder has the newest marker. After a resume, its step is not the highest."""

    def __init__(
        self,
        folders: StepFolders,
        stream: PathLike,
        publisher: Publisher,
        dtype: Literal["bfloat16", "float16"] | None = None,
    ) -> None:
        self._dtype = dtype
        self._folders, self._stream, self._publisher = folders, stream, publisher
        self._left_over = set(self._marked())
        self._seen: _Saved | None = None  # At the last look.
        self._tried: _Saved | None = None
        self._seen_at = 0.0

    def advance(self) -> tuple[VersionInfo, float] | None:
        """One look. Returns the version that it published, if any, and the seconds since the
        folder was first seen.

        A folder is published once two looks have found it the same, and again if it changes.
        """
        found = self._newest()
        if found != self._seen:
            self._seen, self._seen_at = found, time.monotonic()
            return None
        # An older folder becomes the newest when a trainer deletes those past its resume.
        if self._tried and (found == self._tried or found.marked_ns < self._tried.marked_ns):
            return None
        self._check_is_current(found)
        try:
            publish = self._publisher.publish_checkpoint
            info = publish(found.path, step=found.step, dtype=self._dtype).wait()
        except PulseError as error:
            if self._look(found.path, found.step) != found:
                return None  # The trainer was writing or deleting it.
            if not isinstance(error, CorruptError):
                raise
            self._tried = found
            raise UnloadableError(f"{found.path} is left out until it changes: {error}") from None
        self._tried = found
        return info, time.monotonic() - self._seen_at

    def _check_is_current(self, found: _Saved) -> None:
        """A run may have died before its last step was published, and be about to resume from the
        stream's newest. Readers that have resumed would take that last step for the new run's next.
        """
        marker = found.path / str(self._folders.marker)
        if found.has_newer_weights:
            raise NotFoundError(f"{marker} is older than the weights; touch it if they are whole")
        is_left_over = (found.marked_ns, found.step, found.path) in self._left_over
        if is_left_over and (step := self._step_at_start) is not None and found.step > step:
            raise NotFoundError(
                f"{found.path} was saved before this relay started, and may be from a run that "
                f"has been abandoned; to publish it, touch {marker}"
            )

    @cached_property
    def _step_at_start(self) -> int | None:
        """The stream's newest, or None if it has no version."""
        try:
            return next((info.step for info in log(self._stream, last=1)), None)
        except NotFoundError:
            return None

    def _marked(self) -> list[tuple[int, int, Path]]:
        """The time of each marker, with its step and folder."""
        marked = []
        for path, step in self._folders.find().items():
            with suppress(FileNotFoundError):
                marked.append(((path / str(self._folders.marker)).stat().st_mtime_ns, step, path))
        return marked

    def _newest(self) -> _Saved:
        folders = self._folders
        if marked := self._marked():
            _, step, path = max(marked)
            if (saved := self._look(path, step)) is not None:
                return saved
        if not marked and len(folders.find()) > 1:
            raise NotFoundError(
                f"the folders {folders.name} hold no {folders.marker}; is --marker right?"
            )
        raise NotFoundError(f"no {folders.parent / folders.name} holds {folders.marker} yet")

    def _look(self, path: Path, step: int) -> _Saved | None:
        """None if the folder is incomplete, or a file of it vanished."""
        try:
            marked_ns = (path / str(self._folders.marker)).stat().st_mtime_ns
            stats = {str(file): file.lstat() for file in path.rglob("*")}
        except FileNotFoundError:
            return None
        files = frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
        return _Saved(marked_ns, step, path, files)
