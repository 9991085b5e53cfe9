"""`pulse-rl local`: a trainer, workers and a validator, as processes of this machine."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from pulse_rl._errors import PulseError
from pulse_rl._rl.files import lock_folder
from pulse_rl._rl.roles.commands import positive
from pulse_rl._rl.roles.settings import DEFAULT_MODEL
from pulse_rl._rl.tasks.user_code import located

DESCRIPTION = "Run a trainer, workers and a validator on this machine."
EXAMPLES = {
    "Try the roles on a small model": "pulse-rl local --windows 5",
    "Keep the run, with two workers": "pulse-rl local --folder run --workers 2 --set grpo.lr=3e-6",
}

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PATH_KEYS = ("model.name", "task.data")
_CODE_KEYS = ("task.task", "task.reward")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--windows", type=positive, metavar="N", help="stop after this many (default: at Ctrl-C)")
    add("--workers", type=positive, metavar="N", help="how many (default: 1, or as before)")
    add("--model", metavar="MODEL", help=f"a model's name or folder (default: {DEFAULT_MODEL})")
    add("--folder", type=Path, metavar="DIR", help="keep the run here, or resume it from here")
    add(
        "--set",
        type=_change,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="any key of the roles' TOML file, such as grpo.lr=1e-5",
    )
    add("--json", action="store_true", help="print each window as a line of JSON")


def run(args: argparse.Namespace) -> int:
    from pulse_rl._rl.roles.config import parse_value
    from pulse_rl._rl.roles.local_folder import CONFIG, prepare_folder

    changes = {key: parse_value(value) for key, value in args.set}
    if args.model:
        changes["model.name"] = args.model
    for key in _PATH_KEYS:
        if isinstance(value := changes.get(key), str) and Path(value).expanduser().exists():
            changes[key] = str(Path(value).expanduser().absolute())
    for key in _CODE_KEYS:
        if isinstance(value := changes.get(key), str):
            changes[key] = located(value, Path())
    signals: list[int] = []
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, lambda caught, _: signals.append(caught))
    kept = args.folder is not None
    with ExitStack() as stack:
        temporary = None if kept else tempfile.TemporaryDirectory(prefix="pulse-local-")
        folder = args.folder if temporary is None else Path(stack.enter_context(temporary))
        stack.enter_context(lock_folder(folder, "another `pulse-rl local` is already running"))
        roles = prepare_folder(folder, args.workers, changes, kept)
        where = f"in {folder}" if kept else "in a temporary folder; --folder would keep the run"
        print(f"starting {len(roles)} roles {where}", file=sys.stderr, flush=True)
        config = folder.absolute() / CONFIG
        processes = [(role, _start(role, config, key, args, stack)) for role, key in roles]
        return _supervise(processes, signals, lets_trainer_save=kept)


def _change(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    return key.strip(), value


def _start(
    role: str, config: Path, key: Path, args: argparse.Namespace, stack: ExitStack
) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "pulse_rl", role, str(config)]
    command += [f"--key={key}", "--die-with-stdin"]
    if role == "trainer":
        command += ["--json"] * args.json + [f"--windows={args.windows}"] * bool(args.windows)
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=None if role == "trainer" else subprocess.DEVNULL,
        start_new_session=True,  # So that only this process gets Ctrl-C, and stops them in order.
    )
    stack.enter_context(process)
    stack.callback(_kill, process)
    return process


def _supervise(
    processes: list[tuple[str, subprocess.Popen[bytes]]],
    signals: list[int],
    lets_trainer_save: bool,
) -> int:
    (_, trainer), *others = processes
    failure = None
    while not signals and failure is None:
        if (status := trainer.poll()) is not None:
            if status >= 0:
                return status  # It has said why.
            failure = _ending("trainer", status)
        for role, process in others:
            if (status := process.poll()) is not None:
                failure = _ending(role, status)
        time.sleep(0.05)
    for _, process in others:
        _kill(process)
    if lets_trainer_save and trainer.poll() is None:
        with suppress(OSError):  # The terminal may be gone.
            print("stopping; Ctrl-C now would lose the unsaved steps", file=sys.stderr)
        signals.clear()
        trainer.terminate()
        while not signals and trainer.poll() is None:
            time.sleep(0.05)
    if failure is not None:
        raise PulseError(failure)
    return 0


def _ending(role: str, status: int) -> str:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"the {role} {how}, so the run has stopped"


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
