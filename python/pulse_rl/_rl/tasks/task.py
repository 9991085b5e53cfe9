"""What a task is: problems, and a reward for any response to one."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    prompt: str
    answer: str = ""
    tests: tuple[str, ...] = ()
    setup: str = ""  # Code that runs before the tests.
    subject: str = ""


@dataclass(frozen=True)
class Score:
    reward: float  # From 0 to 1.
    correct: bool  # What pass@1 counts.


class Task(ABC):
    """The same settings and files give the same problems, in the same order, on every machine."""

    train: Sequence[Problem]
    validation: Sequence[Problem]
    max_new_tokens: int  # The default.
    chat = True  # Whether prompts go through the tokenizer's chat template, if it has one.
    ends_at_newline = False  # Whether a token that holds a newline ends a response.

    @abstractmethod
    def score(self, attempts: Sequence[tuple[Problem, str]]) -> list[Score]:
        """Scores each response to its problem. Any text is a valid response, from any thread."""

    def sha256(self) -> str:
        """Names the problems and how they are posed. Runs store it, so it must never change."""
        digest = hashlib.sha256()

        def add(*values: object) -> None:
            digest.update(json.dumps(values, separators=(",", ":")).encode() + b"\n")

        add(self.chat, self.ends_at_newline, len(self.train), len(self.validation))
        for problem in (*self.train, *self.validation):
            add(problem.prompt, problem.answer, problem.tests, problem.setup)
        return digest.hexdigest()
