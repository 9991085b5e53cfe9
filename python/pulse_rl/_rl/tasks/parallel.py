"""Spreads scoring over threads, each of which waits for another process."""

import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pulse_rl._rl.settings import TaskSettings

Job = TypeVar("Job", bound=Hashable)
Result = TypeVar("Result")


def job_count(settings: TaskSettings) -> int:
    return settings.score_jobs or min(16, len(os.sched_getaffinity(0)))


def run_distinct(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int
) -> dict[Job, Result]:
    """Does each job once: the responses to a prompt often agree."""
    distinct = list(dict.fromkeys(jobs))
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(distinct, pool.map(work, distinct), strict=True))
