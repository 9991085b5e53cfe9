"""Logs and prints each step, in order, without making training wait for its upload."""

import json
import math
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from pulse_rl import Receipt, TimedOutError, VersionInfo
from pulse_rl._rl.train.log import Line, Log

_SHOWN = {
    "reward": "reward {:.3f}",
    "weight_sparsity": "weights unchanged {:.2%}",
    "gradient_sparsity": "gradient zero {:.2%}",
    "seconds": "{:.1f} s",
    "pass_at_1": "pass@1 {:.3f}",
    "loco_round": "round {}",
    "loco_replicas": "merged {}",
    "loco_message_bytes": "message {:,} B",
    "version": "version {}",
    "patch_bytes": "patch {:,} B",
}


def describe(line: Line) -> str:
    parts = [form.format(line[key]) for key, form in _SHOWN.items() if key in line]
    return "  ".join([f"step {line['step']}", *parts])


class Reporter:
    def __init__(self, log: Log, prints: bool, as_json: bool) -> None:
        self._log = log
        self._prints = prints
        self._format = json.dumps if as_json else describe
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._deadline = math.inf

    def report(self, line: Line, receipt: Receipt | None) -> None:
        self._pending.append(self._thread.submit(self._write, line, receipt))
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def flush(self, seconds: float) -> None:
        """Writes every line, even if this raises a failed upload.

        A line whose upload takes more than `seconds` from now goes without its version.
        """
        self._deadline = time.monotonic() + seconds
        wait(self._pending)
        self._deadline = math.inf
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        """Waits for the uploads, so close the publisher first."""
        self._thread.shutdown()

    def _await(self, receipt: Receipt) -> VersionInfo | None:
        while not receipt.done():
            if time.monotonic() >= self._deadline:
                return None
            with suppress(TimedOutError):
                receipt.wait(0.1)
        return receipt.wait()

    def _write(self, line: Line, receipt: Receipt | None) -> None:
        try:
            if receipt is not None and (info := self._await(receipt)) is not None:
                line |= {"version": info.version, "digest": info.digest}
                if line["step"]:
                    line["patch_bytes"] = info.bytes
        finally:
            self._log.append(line)
        if self._prints:
            # Ctrl-C also ends a `tee`, and the step must still be saved.
            with suppress(BrokenPipeError):
                print(self._format(line), flush=True)
