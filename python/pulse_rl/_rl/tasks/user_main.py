"""What runs inside a `user_process`: it loads the user's code, and then scores with it."""

import asyncio
import copy
import faulthandler
import functools
import inspect
import reprlib
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.tasks.rows import checked_prompt
from pulse_rl._rl.tasks.split import split_problems
from pulse_rl._rl.tasks.user_code import import_named
from pulse_rl._rl.tasks.user_process import Loaded, Request, Setup
from pulse_rl._task import HELD_OUT, Completion, Problem, Score, Task

_Scorer: TypeAlias = Callable[[Problem, Sequence[Completion]], Any]

_LARGEST_REWARD = 1e30  # So that the squares of a group's rewards stay finite.
_GIVEN = ("prompts", "completions", "completion_ids")


def main(descriptor: int) -> None:
    sys.stdout = sys.stderr  # Unlike stdout, it keeps nothing back for a kill to lose.
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        setup: Setup = connection.recv()
        try:
            found, code_sha256 = import_named(setup.name, setup.folder)
            load = _load_function if setup.key == "reward" else _load_task
            scorer, loaded = load(found, setup, code_sha256)
            connection.send(loaded)
        except (Exception, SystemExit) as error:
            connection.send(_describe(error))
            return
        while True:
            connection.send(_answer(scorer, connection.recv(), setup.settings.pass_reward))


def _answer(scorer: _Scorer, request: Request, pass_reward: float) -> list[Score] | str:
    # Unlike a signal, this works in any code, and even if the parent has been killed.
    faulthandler.dump_traceback_later(request.seconds, exit=True)
    try:
        values = scorer(request.problem, [Completion(*one) for one in request.responses])
        if inspect.isawaitable(values):
            values = _event_loop().run_until_complete(values)
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(request.responses):
            return f"it gave {reprlib.repr(values)}, and not a list with one reward a response"
        return [_as_score(value, pass_reward) for value in values]
    except (Exception, SystemExit) as error:
        return f"it raised {_describe(error)}"
    finally:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a reward may keep a client that is bound to it."""
    return asyncio.new_event_loop()


def _as_score(value: Any, pass_reward: float) -> Score:
    if isinstance(value, Score) and value.error:
        return Score(0.0, False, str(value.error))
    reward = value.reward if isinstance(value, Score) else value
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(reward, str | bytes) and abs(number := float(reward)) < _LARGEST_REWARD:
            correct = value.correct if isinstance(value, Score) else number >= pass_reward
            return Score(number, bool(correct))
    return Score(0.0, False, f"it gave {reprlib.repr(reward)}")


def _load_function(function: Any, setup: Setup, code_sha256: str) -> tuple[_Scorer, Loaded]:
    if not callable(function) or inspect.isclass(function):
        raise InvalidArgumentError("it is not a function")
    signature, names = inspect.signature(function), list(dict.fromkeys(_GIVEN + setup.columns))
    if not any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values()):
        wanted = [name for name in names if name in signature.parameters]
    else:
        wanted = names
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise InvalidArgumentError(f"{error}; it can be given {', '.join(names)}") from None

    def score(problem: Problem, responses: Sequence[Completion]) -> Any:
        def for_each(value: Any) -> list[Any]:
            return [copy.deepcopy(value) for _ in responses]

        texts, is_chat = list(map(str, responses)), not isinstance(problem.prompt, str)
        given = {name: for_each(problem.columns.get(name)) for name in setup.columns} | {
            "prompts": for_each(problem.prompt),
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in texts],
            "completion_ids": [list(response.tokens) for response in responses],
        }
        return function(**{name: given[name] for name in wanted})

    return score, Loaded(code_sha256)


def _load_task(kind: Any, setup: Setup, code_sha256: str) -> tuple[_Scorer, Loaded]:
    if not inspect.isclass(kind) or not issubclass(kind, Task):
        raise InvalidArgumentError("it is not a subclass of pulse_rl.Task")
    data, size = setup.settings.data, setup.settings.validation_size
    task: Task = kind(**({} if data is None else {"data": data}))
    task.train, task.validation = _problems(task, "train"), _problems(task, "validation")
    if not task.train:
        raise InvalidArgumentError("it has no problems in `train`")
    if not task.validation:
        task.train, task.validation = split_problems(task.train, size, default_size=HELD_OUT)
    elif size is not None:
        raise InvalidArgumentError("it has its own `validation`, so leave out validation_size")
    elif shared := {p.text for p in task.train} & {p.text for p in task.validation}:
        raise InvalidArgumentError(f"`train` and `validation` share the prompt {min(shared)!r:.80}")
    if type(task.max_new_tokens) is not int or task.max_new_tokens < 1:
        raise InvalidArgumentError("its `max_new_tokens` must be a whole number above 0")

    # The problems stay here, since they may be of the user's own class. Their prompts are sent.
    own = [*task.train, *task.validation]
    sent = [Problem(checked_prompt(p.prompt), columns={"index": i}) for i, p in enumerate(own)]
    attributes = {
        "train": sent[: len(task.train)],
        "validation": sent[len(task.train) :],
        "max_new_tokens": task.max_new_tokens,
        "chat": bool(task.chat),
        "ends_at_newline": bool(task.ends_at_newline),
    }

    def score(problem: Problem, responses: Sequence[Completion]) -> Any:
        return task.score([(own[problem.columns["index"]], response) for response in responses])

    return score, Loaded(code_sha256, task.sha256(), attributes)


def _problems(task: Task, name: str) -> list[Problem]:
    problems = list(getattr(task, name, ()))
    for problem in problems:
        if not isinstance(problem, Problem):
            raise InvalidArgumentError(f"`{name}` holds {problem!r:.40}, not a pulse_rl.Problem")
    return problems


def _describe(error: BaseException) -> str:
    if isinstance(error, InvalidArgumentError):
        return str(error)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(part in frame.filename for part in ("/pulse_rl/", "importlib", "/asyncio/"))
    ]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
