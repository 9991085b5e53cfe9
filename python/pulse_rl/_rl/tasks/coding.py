"""Problems in the form of MBPP, with the paper's reward."""

import ast
import re
import sys
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks.parallel import job_count, run_distinct
from pulse_rl._rl.tasks.responses import ASK_FOR_REASONING, split_reasoning
from pulse_rl._rl.tasks.rows import Row, read_rows
from pulse_rl._rl.tasks.sandbox import Program, Sandbox
from pulse_rl._rl.tasks.split import split_problems
from pulse_rl._task import Problem, Score, Task

_INSTRUCTION = (
    f"{ASK_FOR_REASONING} Then give your code in one block that starts with ```python and ends "
    "with ```. Use only Python's standard library."
)
_OPENING_FENCE = re.compile(r"```([\w+-]*)[ \t]*\n")
_CLOSING_FENCE = re.compile(r"^[ \t]*```|```[ \t]*$", re.MULTILINE)
_PYTHON = ("python", "python3", "py")


class Coding(Task):
    max_new_tokens = 1024

    def __init__(self, settings: TaskSettings) -> None:
        problems = [_problem(row) for row in read_rows(settings)]
        self.train, self.validation = split_problems(
            problems, settings.validation_size, default_size=190
        )
        self._sandbox = Sandbox(settings)
        self._jobs = job_count(settings)

    def score(self, attempts: Sequence[tuple[Problem, str]]) -> list[Score]:
        readings = [_read(response) for _, response in attempts]
        programs = [
            Program(reading.code, problem.setup, problem.tests)
            for (problem, _), reading in zip(attempts, readings, strict=True)
        ]
        outcomes = run_distinct(self._sandbox.run, programs, self._jobs)
        scores = []
        for program, reading in zip(programs, readings, strict=True):
            outcome = outcomes[program]
            share = outcome.passed / len(program.tests)
            reward = 0.7 * share + 0.1 * (outcome.valid + reading.formatted + reading.reasoned)
            scores.append(Score(round(reward, 6), share == 1))
        return scores


def _problem(row: Row) -> Problem:
    question = row.text("text", "prompt")
    if not question:
        raise row.lacks("text", "prompt")
    tests = [textwrap.dedent(test).strip() for test in row.texts("test_list")]
    if not tests:
        raise row.lacks("test_list")
    for number, test in enumerate(tests, 1):
        nodes = ast.walk(_parse(row, f"test {number}", test))
        if not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes):
            raise row.error(f"test {number} has no assert, so wrong code would pass it")
    parts = [*row.texts("test_imports"), *row.texts("test_setup_code")]
    setup = "\n".join(textwrap.dedent(part).strip() for part in parts)
    _parse(row, "the setup code", setup)
    # One test gives the name and the arguments. Showing all would reward a table of answers.
    example = f"{setup}\n{tests[0]}".strip()
    prompt = f"{question}\n\nYour code must pass tests such as this:\n{example}\n\n{_INSTRUCTION}"
    return Problem(prompt, tests=tuple(tests), setup=setup, subject=row.text("subject", "type"))


def _parse(row: Row, what: str, source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of escapes such as "\d", in older code.
            tree = ast.parse(source, "it")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise row.error(f"{what} is not valid Python: {getattr(error, 'msg', error)}") from None
    for module in _imported(tree):
        if module.partition(".")[0] not in sys.stdlib_module_names:  # Every response would fail.
            raise row.error(f"{what} imports {module}, which is not in the standard library")
    return tree


def _imported(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


@dataclass(frozen=True)
class _Reading:
    code: str
    formatted: bool
    reasoned: bool


def _read(response: str) -> _Reading:
    reasoned, rest = split_reasoning(response.replace("\r\n", "\n"))
    blocks: list[tuple[str, str, bool]] = []
    position = 0
    while opening := _OPENING_FENCE.search(rest, position):
        closing = _CLOSING_FENCE.search(rest, opening.end())
        stop, position = closing.span() if closing else (len(rest), len(rest))
        blocks.append((opening[1].lower(), rest[opening.end() : stop], closing is not None))
    formatted = [(language in _PYTHON, closed) for language, _, closed in blocks] == [(True, True)]
    sources = [source for language, source, _ in blocks if language in (*_PYTHON, "")]
    # A block after the solution usually shows how to call it.
    code = next((source for source in reversed(sources) if "def " in source), None)
    code = textwrap.dedent(code or (sources[-1] if sources else rest)).strip()
    return _Reading(code, formatted and bool(code), reasoned)
