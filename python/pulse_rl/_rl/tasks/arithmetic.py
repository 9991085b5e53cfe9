"""A generated task, with responses so short that a small model learns it on a CPU."""

import re
from collections.abc import Sequence
from itertools import product

from pulse_rl._rl.tasks.split import split_problems
from pulse_rl._task import Problem, Score, Task

_LEADING_NUMBER = re.compile(r"\s*([0-9]+)(.*)", re.DOTALL)


class Arithmetic(Task):
    """`7+5=` is answered by `12`, and then a newline or the end of the text.

    A worked line comes first. Without it a small base model is almost never right, and so has
    nothing to learn from.
    """

    max_new_tokens = 3
    chat = False
    ends_at_newline = True

    def __init__(self, validation_size: int | None = None) -> None:
        digits = list(product(range(10), repeat=2))
        problems = [
            *(
                _problem("1+2=3", f"{a}+{b}", a + b, "sum")
                for a, b in product(range(20), range(10))
            ),
            *(_problem("5-2=3", f"{a + b}-{b}", a, "difference") for a, b in digits),
            *(_problem("2*3=6", f"{a}*{b}", a * b, "product") for a, b in digits),
        ]
        self.train, self.validation = split_problems(problems, validation_size, default_size=80)

    def score(self, attempts: Sequence[tuple[Problem, str]]) -> list[Score]:
        return [_score(problem, response) for problem, response in attempts]


def _problem(example: str, question: str, answer: int, subject: str) -> Problem:
    return Problem(f"{example}\n{question}=", str(answer), subject=subject)


def _score(problem: Problem, response: str) -> Score:
    found = _LEADING_NUMBER.match(response)
    if found is None:
        return Score(0.0, False)
    correct = found[1] == problem.answer
    return Score(0.7 * correct + 0.15 + 0.15 * (not found[2].strip()), correct)
