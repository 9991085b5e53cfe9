"""A generated task, with responses so short that a small model learns it on a CPU."""

import re
from collections.abc import Sequence

from pulse_rl.rl.tasks.split import split_problems
from pulse_rl.rl.tasks.task import Problem, Score, Task

_LEADING_NUMBER = re.compile(r"\s*([0-9]+)(.*)", re.DOTALL)


class Arithmetic(Task):
    """`37+25=` is answered by `62`, and then a newline or the end of the text."""

    max_new_tokens = 4
    chat = False
    ends_at_newline = True

    def __init__(self, validation_size: int | None = None) -> None:
        pairs = [(a, b) for a in range(2, 50) for b in range(2, 50)]
        problems = [
            *(Problem(f"{a}+{b}=", str(a + b), subject="sum") for a, b in pairs),
            *(Problem(f"{a + b}-{b}=", str(a), subject="difference") for a, b in pairs),
            *(Problem(f"{a}*{b}=", str(a * b), subject="product") for a, b in pairs if b < 10),
        ]
        self.train, self.validation = split_problems(problems, validation_size, default_size=128)

    def score(self, attempts: Sequence[tuple[Problem, str]]) -> list[Score]:
        return [_score(problem, response) for problem, response in attempts]


def _score(problem: Problem, response: str) -> Score:
    found = _LEADING_NUMBER.match(response)
    if found is None:
        return Score(0.0, False)
    correct = found[1] == problem.answer
    return Score(0.7 * correct + 0.15 + 0.15 * (not found[2].strip()), correct)
