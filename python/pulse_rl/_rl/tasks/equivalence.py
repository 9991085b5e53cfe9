"""Asks math-verify whether answers agree, in processes that a runaway answer can kill.

Its own timeouts are signals, which work on the main thread only and do not limit memory.
"""

import contextlib
import importlib.util
import json
import queue
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path

from pulse_rl._errors import UnavailableError
from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks.parallel import job_count, run_distinct

_WORKER = Path(__file__).with_name("equivalence_worker.py")


class Equivalence:
    """Workers start when first needed, and end with this object or this process."""

    def __init__(self, settings: TaskSettings) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise ModuleNotFoundError("No module named 'math_verify'", name="math_verify")
        self._jobs = job_count(settings)
        limits = [str(settings.score_seconds), str(settings.score_megabytes)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for _ in range(self._jobs):
            worker = _Worker([sys.executable, str(_WORKER), *limits])
            weakref.finalize(self, worker.stop)
            self._idle.put(worker)

    def check(self, pairs: Sequence[tuple[str, str]]) -> list[bool]:
        """For each (gold, answer). An answer that passes a limit is wrong."""
        agrees = run_distinct(self._check_one, pairs, self._jobs)
        return [agrees[pair] for pair in pairs]

    def _check_one(self, pair: tuple[str, str]) -> bool:
        gold, answer = pair
        if not answer or answer == gold:
            return bool(answer)
        worker = self._idle.get()
        try:
            return worker.ask(gold, answer)
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, gold: str, answer: str) -> bool:
        if self._process is None or self._process.poll() is not None:
            self._start()
        reply = self._exchange(json.dumps([gold, answer]).encode() + b"\n")
        if not reply:
            self.stop()
        return reply == b"1\n"

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None

    def _start(self) -> None:
        self.stop()
        # Its own session keeps Ctrl-C from killing it, which would score a right answer as wrong.
        self._process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        greeting = self._exchange(b"")
        if greeting != b"ready\n":
            self.stop()
            reason = greeting.decode(errors="replace").strip() or "its process ended"
            raise UnavailableError(f"math-verify cannot start: {reason}")

    def _exchange(self, request: bytes) -> bytes:
        """Returns nothing if the worker has died."""
        assert self._process and self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        return self._process.stdout.readline()
