"""What a task is: problems, and a reward for any response to one."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Prompt: TypeAlias = str | list[dict[str, Any]]

HELD_OUT = 200  # Problems of a user's task, by default.


@dataclass(frozen=True)
class Problem:
    """A prompt, as text or as chat messages, and whatever its task needs to score a response."""

    prompt: Prompt
    answer: str = ""
    tests: tuple[str, ...] = ()
    setup: str = ""  # Code that runs before the tests.
    subject: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @property
    def text(self) -> str:
        """The prompt, with messages as JSON."""
        return self.prompt if isinstance(self.prompt, str) else canonical_json(self.prompt)


@dataclass(frozen=True)
class Score:
    """What a task makes of one response."""

    reward: float
    correct: bool  # What pass@1 counts.
    error: str = ""  # Why the response could not be scored, if it could not.


class Completion(str):
    """A response's text, which also has its tokens."""

    tokens: tuple[int, ...]

    def __new__(cls, text: str, tokens: Sequence[int] = ()) -> "Completion":
        made = super().__new__(cls, text)
        made.tokens = tuple(tokens)
        return made


class Task(ABC):
    """Problems, and a reward for any response to one. `--task MODULE:CLASS` names a subclass.

    The same settings and files must give the same problems, in the same order, on every machine.
    """

    train: Sequence[Problem]
    validation: Sequence[Problem] = ()
    max_new_tokens = 256  # The default.
    chat = True  # Whether text prompts go through the tokenizer's chat template, if it has one.
    ends_at_newline = False  # Whether a token that holds a newline ends a response.
    reward_sha256 = ""  # PULSE sets it, to a hash of a user's code.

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
            add(problem.text, problem.answer, problem.tests, problem.setup)
            if problem.columns:
                add(canonical_json(dict(problem.columns)))
        return digest.hexdigest()


def canonical_json(value: Any) -> str:
    """The same whatever the order of keys. A data set's dates and the like count as their text."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=_as_json)


def _as_json(value: Any) -> Any:
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else str(value)
