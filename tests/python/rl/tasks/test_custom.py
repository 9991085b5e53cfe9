"""A user's reward function or task class, and the ways in which it can be wrong."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from pulse_rl import CorruptError, InvalidArgumentError
from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks import Score, load_task
from pulse_rl._task import Completion

MANUAL = (Path(__file__).parents[4] / "docs/research/own-task.md").read_text()
ROWS = [{"prompt": "1+1= ", "answer": "2"}, {"prompt": "2+2=", "level": [3]}]
LENGTH = "def f(completions): return [len(text) for text in completions]\n"


def manuals_file(name):
    return re.search(rf"```python\n(# {name}\n.*?)```", MANUAL, re.DOTALL)[1]


@pytest.fixture
def load(tmp_path):
    def load(source=None, rows=ROWS, scoring=True, **settings):
        if source is not None:
            source = textwrap.dedent(source).encode() if isinstance(source, str) else source
            (tmp_path / "mine.py").write_bytes(source)
        data = tmp_path / "rows.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if "task" not in settings:
            settings = {"data": str(data), "reward": "mine:f", "validation_size": 0} | settings
        return load_task(TaskSettings(**settings), tmp_path, scoring)

    return load


def scores(task, *responses):
    return task.score([(task.train[0], response) for response in responses])


def test_the_function_is_called_as_trl_calls_it(load, tmp_path, capfd):
    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": "3+3"}]
    source = """
        import json, numpy
        async def f(**given):
            print(json.dumps(given))
            return numpy.arange(len(given["prompts"]))
    """
    task = load(source, [ROWS[0], {"prompt": chat, "level": [3]}])
    text, messages = sorted(task.train, key=lambda problem: problem.text)
    attempts = [(text, Completion("a", [5])), (text, Completion("b", [6, 0])), (messages, "c")]
    assert task.score(attempts) == [Score(0, False), Score(1, True), Score(0, False)]
    out, printed = capfd.readouterr()
    assert out == "" and list(map(json.loads, printed.splitlines())) == [
        {
            "prompts": ["1+1= "] * 2,
            "completions": ["a", "b"],
            "completion_ids": [[5], [6, 0]],
            "answer": ["2"] * 2,
            "level": [None] * 2,
        },
        {
            "prompts": [chat],
            "completions": [[{"role": "assistant", "content": "c"}]],
            "completion_ids": [[]],
            "answer": [None],
            "level": [[3]],
        },
    ]


FRAGILE = """
    import os, re
    def f(completions):
        return [eval(text) for text in completions]
"""


def test_a_failure_costs_only_its_response_and_names_it(load, caplog):
    task = load(FRAGILE)
    causes = {
        "1/0": r"it raised ZeroDivisionError: division by zero \(.*mine.py, line 4\)",
        "float('nan')": "it gave nan",
        "None": "it gave None",
        "'1'": "it gave '1'",
        "os._exit(3)": "its process ended with status 3",
        "1e300": "it gave 1e",
    }
    first, *failed, last = scores(task, "2", *causes, "-1")
    assert (first, last) == (Score(2, True), Score(-1, False))
    for score, cause in zip(failed, causes.values(), strict=True):
        assert (score.reward, score.correct) == (-1, False) and re.match(cause, score.error)
    assert "mine:f failed on the response '1/0' to the prompt '" in caplog.text
    assert "failed on 6 of 8" in caplog.text


def test_a_score_with_an_error_is_a_failure(load):
    task = load(f"from pulse_rl import Score\n{textwrap.dedent(FRAGILE)}")
    found = scores(task, "Score(9, True, 'no judge')", "-1")
    assert found == [Score(-1, False, "no judge"), Score(-1, False)]


def test_a_hang_that_holds_the_interpreter_is_ended(load, tmp_path):
    task = load(FRAGILE, score_seconds=1)
    endless = "re.match('(a+)+b', 'a' * 99)"
    assert "it took over 1 s" in scores(task, endless)[0].error
    assert scores(task, "0.5") == [Score(0.5, False)]

    assert scores(task, "os._exit(0)")[0].error
    (tmp_path / "mine.py").write_text(LENGTH)
    with pytest.raises(InvalidArgumentError, match="was changed while in use"):
        scores(task, "0.5")


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (None, {}, "reward mine:f cannot be used: ModuleNotFoundError: No module named 'mine'"),
        ("def f(:", {}, "SyntaxError.*line 1"),
        ("def f(completions, answers): ...", {}, "'answers'; it can be given prompts, .*level"),
        ("class T: ...", {"task": "mine:T"}, "task mine:T .* not a subclass of pulse_rl.Task"),
        (None, {"reward": "mine"}, "reward must be MODULE:FUNCTION"),
        (None, {"task": "math", "reward": "mine:f"}, "cannot be used with the task math"),
        (None, {"data": None}, "data is needed with a reward"),
    ],
)
def test_code_that_cannot_work_is_refused_at_the_start(load, source, settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load(source, **settings)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, "needs 'prompt', and has 'question'"),
        ({"prompt": 7}, "a prompt must be text, or a list of messages"),
        ({"prompt": [{"role": "user"}]}, "a prompt must be text, or a list of messages"),
        ({"prompt": "\ud800"}, "a prompt holds half a character"),
        ({"prompt": "?", "x": json.loads("[" * 70 + "]" * 70)}, "it is nested more than 64 deep"),
    ],
)
def test_a_bad_row_is_named(load, row, message):
    with pytest.raises(CorruptError, match=f"rows.jsonl, line 3: {message}"):
        load(rows=[*ROWS, row], scoring=False)


def test_the_problems_hash_covers_their_columns_and_not_their_order(load):
    def hashed(rows):
        return load(rows=rows, scoring=False).sha256()

    assert hashed(ROWS) == hashed([dict(reversed(row.items())) for row in reversed(ROWS)])
    assert hashed(ROWS) != hashed([ROWS[0] | {"answer": "3"}, ROWS[1]])


def test_the_rewards_hash_covers_its_helpers_and_not_how_it_was_saved(load, tmp_path):
    source = f"import helper\n{LENGTH}"
    (tmp_path / "helper.py").write_text("SCALE = 1")
    first = load(source).reward_sha256
    windows = source.replace("\n", "\r\n").encode("utf-8-sig")
    assert load(windows, reward=f"{tmp_path}/mine.py:f", pass_reward=1).reward_sha256 == first
    assert load(pass_reward=2).reward_sha256 != first
    (tmp_path / "helper.py").write_text("SCALE = 20")
    assert load().reward_sha256 != first


def test_the_manuals_class_is_split_and_scored(load):
    task = load(manuals_file("sums.py"), task="mine:Sums")
    assert (len(task.train), len(task.validation)) == (80, 20)
    assert (task.max_new_tokens, task.chat, task.ends_at_newline) == (4, False, True)
    problem = task.validation[3]
    right = str(sum(map(int, problem.prompt.rstrip("=").split("+"))))
    assert task.score([(problem, right), (problem, "x")]) == [Score(1, True), Score(0, False)]
