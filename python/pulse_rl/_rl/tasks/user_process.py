"""The process in which a user's reward or task runs, so that a hang or a crash ends only that."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from pulse_rl._rl.settings import SettingError, TaskSettings
from pulse_rl._task import Problem, Score

_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from pulse_rl._rl.tasks.user_main import main; "
    "main(int(sys.argv[1]))"
)
_SECONDS_TO_END = 2  # At its limit the process prints its stack, and ends by itself.


@dataclass(frozen=True)
class Setup:
    settings: TaskSettings
    folder: Path
    columns: tuple[str, ...] = ()  # Those that a reward function can be given.

    @property
    def key(self) -> str:
        return "reward" if self.settings.reward else "task"

    @property
    def name(self) -> str:
        return self.settings.reward or self.settings.task


class Loaded(NamedTuple):
    code_sha256: str
    task_sha256: str = ""
    attributes: Mapping[str, Any] = {}  # A task class's problems, and how they are posed.


class Request(NamedTuple):
    problem: Problem
    responses: Sequence[tuple[str, tuple[int, ...]]]  # The text and the tokens of each.
    seconds: int


class UserProcess:
    """It ends with this object. Only one thread may use it at a time."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.loaded = self._start()

    def score(self, request: Request) -> list[Score] | str:
        """The scores, or what went wrong."""
        if not self._stop.alive or self._process.poll() is not None:
            self.stop()
            if self._start()[:2] != self.loaded[:2]:
                self.stop()
                raise self._mistake("was changed while in use; start again to use it as it is now")
        began = time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(request)
            if self._connection.poll(request.seconds + _SECONDS_TO_END):
                reply: list[Score] | str = self._connection.recv()
                return reply
        self.stop()
        if time.monotonic() - began >= request.seconds:
            return f"it took over {request.seconds} s, which score_seconds allows"
        return f"its process ended with status {self._process.returncode}"

    def stop(self) -> None:
        self._stop()

    def _start(self) -> Loaded:
        self._connection, theirs = Pipe()
        paths = [str(Path(entry).absolute()) for entry in sys.path]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *paths],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What it prints must not mix with `--json`.
                pass_fds=[theirs.fileno()],
                cwd=self._setup.folder,
                start_new_session=True,  # Ctrl-C would otherwise count as a failure of the reward.
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._connection)
        try:
            self._connection.send(self._setup)
            reply: Loaded | str = self._connection.recv()
        except (EOFError, OSError):
            reply = f"its process ended with status {self._process.wait()}"
        if isinstance(reply, str):
            self.stop()
            raise self._mistake(f"cannot be used: {reply}")
        return reply

    def _mistake(self, problem: str) -> SettingError:
        return SettingError(self._setup.key, f"{self._setup.name} {problem}")


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
