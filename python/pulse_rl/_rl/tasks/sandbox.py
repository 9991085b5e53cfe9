"""Runs one program and its tests under bubblewrap, by starting `sandboxed.main` there."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pulse_rl._errors import UnavailableError, UnsupportedError
from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks.sandboxed.limits import SCRATCH_BYTES, wall_seconds

_SANDBOXED = Path(__file__).resolve().with_name("sandboxed")
# The first entry of the path would be the working folder, where the program can write.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; from sandboxed.main import main; main(*sys.argv[2:])"
)
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}  # Sets iterate alike on every machine.
# Not all of /usr: containers keep their application, and its secrets, in /usr/src.
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_PATIENCE_SECONDS = 60  # Beyond the time limit, which the tester enforces itself.


@dataclass(frozen=True)
class Program:
    code: str
    setup: str
    tests: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    valid: bool  # The code compiles, and defines a function or a class.
    passed: int


class Sandbox:
    """Making it checks that a program can run. `run` may be called from any thread."""

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings
        # A virtual environment is left outside, so the program has the standard library only.
        self._python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
        if settings.unsafe_no_sandbox:
            logging.getLogger(__name__).warning(
                "generated code runs with no sandbox: it can reach your files and the network"
            )
        try:
            if self.run(Program("def one(): return 1", "", ("assert one() == 1",))).passed != 1:
                raise UnavailableError("a correct program failed its test")
        except UnavailableError as error:
            if settings.unsafe_no_sandbox:
                raise
            raise UnsupportedError(
                f"{error}. Generated code is not run without the sandbox, unless you pass "
                "--unsafe-no-sandbox (unsafe_no_sandbox in a settings file)"
            ) from None

    def run(self, program: Program) -> Outcome:
        """A failure of the sandbox itself is raised, so that it never becomes a reward."""
        if not program.code:
            return Outcome(False, 0)
        with contextlib.ExitStack() as stack:
            null = stack.enter_context(Path(os.devnull).open("r+b")).fileno()
            if self._settings.unsafe_no_sandbox:
                scratch = tempfile.TemporaryDirectory(prefix="pulse-", ignore_cleanup_errors=True)
                folder, command = (
                    stack.enter_context(scratch),
                    self._tester_command(_SANDBOXED.parent, null),
                )
            else:
                folder, command = (
                    "/",
                    [*self._bubblewrap(), *self._tester_command(Path("/pulse"), null)],
                )
            report, errors = self._execute(command, folder, null, program)
        if report[:1] != ["ready"]:
            reason = errors[-1].rstrip(".") if errors else "it ended or hung, and gave no reason"
            raise UnavailableError(f"the sandbox cannot start: {reason}")
        return Outcome("valid" in report, report.count("passed"))

    def _execute(
        self, command: list[str], folder: str, null: int, program: Program
    ) -> tuple[list[str], list[str]]:
        """Returns the lines of the tester's two outputs, which the program cannot write to."""
        timeout = wall_seconds(self._settings.score_seconds) + _PATIENCE_SECONDS
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[null],
            cwd=folder,
            env=_ENVIRONMENT,
            start_new_session=True,
            errors="replace",
        ) as process:
            try:
                output = process.communicate(json.dumps(dataclasses.asdict(program)), timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output = process.communicate()
        return output[0].splitlines(), output[1].strip().splitlines()

    def _tester_command(self, package_parent: Path, null: int) -> list[str]:
        settings = self._settings
        confined = not settings.unsafe_no_sandbox
        arguments = (null, settings.score_seconds, settings.score_megabytes, int(confined))
        return [str(self._python), "-BSs", "-c", _START, str(package_parent), *map(str, arguments)]

    def _bubblewrap(self) -> list[str]:
        program = shutil.which("bwrap")
        if program is None:
            raise UnavailableError("the sandbox cannot start: install bubblewrap, for `bwrap`")
        prefixes = {Path(prefix).resolve() for prefix in (sys.base_prefix, sys.base_exec_prefix)}
        python_libraries = [prefix / name for prefix in prefixes for name in ("lib", "lib64")]
        visible = dict.fromkeys(map(str, (*_LIBRARIES, *python_libraries, self._python)))
        packages = [found for path in visible for found in _package_folders(path)]
        # There is no /proc or /dev: root owns their files, even with no capabilities.
        return [
            *(program, "--unshare-all", "--die-with-parent", "--new-session"),
            *("--cap-drop", "ALL", "--hostname", "sandbox"),
            *(*_scratch_size(program), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *(word for path in visible for word in ("--ro-bind-try", path, path)),
            *(word for path in packages for word in ("--tmpfs", path, "--remount-ro", path)),
            *("--ro-bind", str(_SANDBOXED), "/pulse/sandboxed", "--remount-ro", "/"),
        ]


@functools.cache
def _package_folders(libraries: str) -> list[str]:
    """Installed packages lie among the standard library. A link needs no cover: its target has."""
    found = Path(libraries).glob("python*/*-packages")
    return [str(p) for p in found if p.is_dir() and not (p.is_symlink() or p.parent.is_symlink())]


@functools.cache
def _scratch_size(program: str) -> tuple[str, ...]:
    """Bubblewrap refuses this before 0.7, or if setuid. Then only the tester watches the size."""
    option = ("--size", str(SCRATCH_BYTES))
    trial = subprocess.run([program, *option, "--tmpfs", "/tmp", "--version"], capture_output=True)
    return option if trial.returncode == 0 else ()
