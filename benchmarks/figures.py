"""Taking measurements, and printing them beside their targets."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

MB = 1e6
GB = 1e9


@dataclass
class Figure:
    label: str
    value: float
    unit: str
    limit: float | None = None
    detail: str = ""
    at_least: bool = False

    @property
    def missed(self) -> bool:
        if self.limit is None:
            return False
        return self.value < self.limit if self.at_least else self.value > self.limit

    def __str__(self) -> str:
        bound = "at least" if self.at_least else "at most"
        target = "" if self.limit is None else f"{bound} {self.limit:.4g}"
        verdict = "" if self.limit is None else "MISSED" if self.missed else "met"
        value = f"{self.value:.2f}" if self.unit in ("x", "s") else f"{self.value:.1f}"
        return f"{self.label:<52}{value:>8} {self.unit:<3} {target:<14}{verdict:<8}{self.detail}"


def report(figures: Iterable[Figure]) -> int:
    """Prints each as it comes, and returns the exit status: 1 if any target is missed."""
    missed = False
    for figure in figures:
        print(figure, flush=True)
        missed |= figure.missed
    return int(missed)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def anonymous_memory(process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return (
        sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
        << 10
    )


class MemoryWatch:
    """Samples the anonymous memory of a new process, or what this one adds to `start`, which by
    default is what it has now. `less` gives bytes that do not count.
    """

    def __init__(
        self, process: int | str = "self", start: int | None = None, less: Callable[[], int] = int
    ) -> None:
        self._measure: Callable[[], int] = lambda: anonymous_memory(process) - less()
        if start is None:
            start = self._measure() if process == "self" else 0
        self._start = self._peak = start
        self._stop = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()

    def stop(self) -> int:
        """The peak, in bytes."""
        self._stop.set()
        self._sampler.join()
        return max(self._peak, self._measure()) - self._start

    def _sample(self) -> None:
        while not self._stop.wait(0.01):
            self._peak = max(self._peak, self._measure())
