"""The user's own task: a file of prompts with a reward function, or a subclass of `Task`."""

import hashlib
import itertools
import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks.rows import Row, read_rows
from pulse_rl._rl.tasks.split import split_problems
from pulse_rl._rl.tasks.user_process import Request, Setup, UserProcess
from pulse_rl._task import HELD_OUT, Problem, Score, Task

_FAILURES_NAMED = 5  # In each call.
_LONGEST_ERROR = 300  # A verdict holds one for each rollout.
_logger = logging.getLogger("pulse_rl")


class _UserScored(Task):
    """Scores one problem's responses at a time. A failure costs only the response that meets it."""

    def __init__(self, setup: Setup, scoring: bool) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._process = UserProcess(setup) if scoring else None
        if self._process is not None:
            code = f"{self._process.loaded.code_sha256} {float(setup.settings.pass_reward)}"
            self.reward_sha256 = hashlib.sha256(code.encode()).hexdigest()

    def score(self, attempts: Sequence[tuple[Problem, str]]) -> list[Score]:
        scores: list[Score] = []
        failures = 0
        for problem, run in itertools.groupby(attempts, key=lambda attempt: attempt[0]):
            responses = [response for _, response in run]
            with self._lock:
                own = self._score_group(problem, responses)
            # Any higher reward would teach the model to break the reward.
            lowest = min(0.0, *(score.reward for score in own))
            for response, score in zip(responses, own, strict=True):
                failures += bool(score.error)
                if score.error and failures <= _FAILURES_NAMED:
                    _logger.warning(
                        "%s failed on the response %.200r to the prompt %.200r: %s. It scores %g",
                        *(self._setup.name, response, problem.text, score.error, lowest),
                    )
                error = score.error.encode("ascii", "backslashreplace").decode()[:_LONGEST_ERROR]
                scores.append(replace(score, reward=lowest, error=error) if error else score)
        if failures > _FAILURES_NAMED:
            _logger.warning("%s failed on %d of %d", self._setup.name, failures, len(attempts))
        return scores

    def _score_group(self, problem: Problem, responses: Sequence[str]) -> list[Score]:
        assert self._process is not None
        plain = [(str(response), getattr(response, "tokens", ())) for response in responses]
        seconds = self._setup.settings.score_seconds * len(responses)
        reply = self._process.score(Request(problem, plain, seconds))
        if not isinstance(reply, str):
            return reply
        if len(responses) == 1:
            return [Score(0.0, False, reply)]
        scores = [score for one in responses for score in self._score_group(problem, [one])]
        if not any(score.error for score in scores):
            _logger.warning(
                "%s failed on the responses to the prompt %.200r: %s. It then scored each alone",
                *(self._setup.name, problem.text, reply),
            )
        return scores


class RewardFunction(_UserScored):
    """As in TRL, a prompt of text is used as it is, and only messages get the chat template.

    Without `scoring`, the function is not imported, and need not be on this machine.
    """

    chat = False

    def __init__(self, settings: TaskSettings, folder: Path, scoring: bool) -> None:
        problems = list(map(_problem, read_rows(settings)))
        self.train, self.validation = split_problems(
            problems, settings.validation_size, default_size=HELD_OUT
        )
        columns = tuple(dict.fromkeys(name for problem in problems for name in problem.columns))
        super().__init__(Setup(settings, folder, columns), scoring)


class TaskClass(_UserScored):
    def __init__(self, settings: TaskSettings, folder: Path, scoring: bool) -> None:
        if settings.data is not None and Path(settings.data).exists():
            settings = replace(settings, data=str(Path(settings.data).absolute()))
        super().__init__(Setup(settings, folder), scoring=True)
        assert self._process is not None
        vars(self).update(self._process.loaded.attributes)
        self._sha256 = self._process.loaded.task_sha256
        if not scoring:
            self._process.stop()

    def sha256(self) -> str:
        return self._sha256


def _problem(row: Row) -> Problem:
    columns = row.columns()
    subject = columns.get("subject", columns.get("type"))
    return Problem(
        row.prompt(), subject=subject if isinstance(subject, str) else "", columns=columns
    )
