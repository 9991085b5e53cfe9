"""Problems in the form of MATH, with the paper's reward."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pulse_rl._errors import CorruptError
from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks.equivalence import Equivalence
from pulse_rl._rl.tasks.responses import ASK_FOR_REASONING, last_boxed, split_reasoning
from pulse_rl._rl.tasks.rows import Row, read_rows
from pulse_rl._rl.tasks.split import split_problems
from pulse_rl._task import Problem, Score, Task

_INSTRUCTION = (
    f"{ASK_FOR_REASONING} Then give the final answer alone between <answer> and </answer>, "
    "and write nothing after it."
)
_MATH_DELIMITERS = (("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"))
# JSON reads a hand-typed \frac, \boxed, \times or \right as a control character and some letters.
_LOST_BACKSLASH = re.compile(r"[\x08\f][a-z]+|\t(?:imes|ext|heta|frac)|\right")
_LOG = logging.getLogger(__name__)


class Maths(Task):
    max_new_tokens = 1024

    def __init__(self, settings: TaskSettings) -> None:
        problems = [problem for row in read_rows(settings) if (problem := _problem(row))]
        if not problems:
            raise CorruptError(f"{settings.data} holds no problem with an answer")
        self.train, self.validation = split_problems(
            problems, settings.validation_size, default_size=500
        )
        self._equivalence = Equivalence(settings)

    def score(self, attempts: Sequence[tuple[Problem, str]]) -> list[Score]:
        readings = [(problem.answer, _read(response)) for problem, response in attempts]
        matches = self._equivalence.check([(gold, reading.answer) for gold, reading in readings])
        return [
            Score(round(0.7 * correct + reading.form_reward, 6), correct)
            for (_, reading), correct in zip(readings, matches, strict=True)
        ]


def _problem(row: Row) -> Problem | None:
    question = row.text("problem")
    if not question:
        raise row.lacks("problem")
    _check_backslashes(row)
    answer: str | None = row.text("answer")
    if not answer:
        if not (solution := row.text("solution")):
            raise row.lacks("answer", "solution")
        answer = last_boxed(solution)
    if answer is None:
        raise row.error("there is no 'answer', and 'solution' has no complete \\boxed{...}")
    if not (answer := _bare(answer)):  # Refusing these would refuse copies of MATH itself.
        _LOG.warning("%s: left out: its answer is empty", row.place)
        return None
    return Problem(f"{question}\n\n{_INSTRUCTION}", answer, subject=row.text("subject", "type"))


def _check_backslashes(row: Row) -> None:
    """A damaged question can still be read, but no response would match a damaged answer."""
    for name in ("problem", "answer"):
        if found := _LOST_BACKSLASH.search(str(row.fields.get(name))):
            typed = json.dumps(found[0]).strip('"')
            error = row.error(f"{name!r} has {typed}, which JSON must spell \\{typed}")
            if name == "answer":
                raise error
            _LOG.warning("%s", error)


@dataclass(frozen=True)
class _Reading:
    answer: str
    form_reward: float


def _read(response: str) -> _Reading:
    reasoned, rest = split_reasoning(response)
    before, closed, after = rest.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    if not (opened and closed and answer.strip()):
        return _Reading(last_boxed(response) or "", 0.1 * reasoned)
    formatted = rest.count("<answer>") == rest.count("</answer>") == 1
    return _Reading(_bare(answer), 0.15 * formatted + 0.1 * reasoned + 0.05 * (not after.strip()))


def _bare(answer: str) -> str:
    """Without a box or delimiters around it."""
    boxed = last_boxed(answer)
    answer = answer.strip() if boxed is None else boxed
    for opening, closing in _MATH_DELIMITERS:
        inside = answer[len(opening) : -len(closing)]
        if answer == opening + inside + closing and closing not in inside.replace(r"\$", ""):
            return inside.strip()
    return answer
