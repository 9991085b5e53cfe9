"""The reward for a response to a maths problem."""

import pytest

from pulse_rl import UnavailableError
from pulse_rl._rl.tasks import Problem, Score

THOUGHT = "<reasoning>Halve one.</reasoning>\n"
HALF = Problem("?", r"\frac{1}{2}")


@pytest.fixture(scope="module")
def maths(task_from):
    return task_from("math", [{"problem": "?", "answer": "1"}], score_seconds=1, score_jobs=1)


@pytest.mark.parametrize(
    ("response", "reward", "correct"),
    [
        (THOUGHT + "<answer>0.5</answer>\n", 1.0, True),
        (THOUGHT + "<answer>2</answer>", 0.3, False),
        (THOUGHT + "<answer>0.5</answer> Done!", 0.95, True),
        ("<answer>0.5</answer>", 0.9, True),
        ("<reasoning> </reasoning><answer>0.5</answer>", 0.9, True),
        (THOUGHT + r"So \boxed{\frac12}.", 0.8, True),
        (THOUGHT + "<answer>2</answer><answer>0.5</answer>", 0.85, True),
        (THOUGHT + "<answer>0.5</answer><answer>2</answer>", 0.15, False),
        ("<reasoning>In <answer>x</answer>.</reasoning> \\boxed{0.5}", 0.8, True),
        (
            "<think><answer>1</answer></think><reasoning>So.</reasoning><answer>0.5</answer>",
            1,
            True,
        ),
        ("between <reasoning> and </reasoning>, between <answer> and </answer>", 0, False),
        ("<reasoning>I use <answer>.</reasoning><answer>0.5</answer>", 1.0, True),
        (THOUGHT + "<answer></answer>", 0.1, False),
        (THOUGHT + "<answer>0.5", 0.1, False),
        ("0.5", 0.0, False),
        ("", 0.0, False),
        ("<answer>\0\ud83d{{{\\</answer>", 0.2, False),
    ],
)
def test_the_papers_four_parts(maths, response, reward, correct):
    assert maths.score([(HALF, response)]) == [Score(reward, correct)]


def test_answers_are_compared_by_value(maths):
    cases = {
        (r"\frac{1}{2}", r"$\dfrac{2}{4}$"): True,
        (r"\frac{1}{2}", r"\boxed{1/2}"): True,
        (r"2\sqrt{2}", r"\sqrt{8}"): True,
        ("(x+1)^2", "x^2+2x+1"): True,
        (r"10,\!000", "10000"): True,
        (r"90^\circ", "90"): True,
        (r"\$18.90", "18.9"): True,
        (r"\text{Evelyn}", "Evelyn"): True,
        ("5", "x = 5"): True,
        (r"\{1, 2\}", r"\{2, 1\}"): True,
        ("(1, 2)", "(2, 1)"): False,
        ("[1, 2)", "[1, 2]"): False,
        (r"\frac{1}{3}", "0.33"): False,
        ("5", "-5"): False,
        ("5", "4, 5"): False,
        ("5", "4 or 5"): False,
        ("5", "4} {5"): False,
    }
    scores = maths.score([(Problem("?", gold), f"<answer>{text}</answer>") for gold, text in cases])
    assert dict(zip(cases, (score.correct for score in scores), strict=True)) == cases


def test_an_answer_is_never_run_as_python(maths, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    answers = [code, rf"\text{{{code}}}", rf"\{{\text{{{code}}}, 1\}}"]
    scores = maths.score([(HALF, f"<answer>{answer}</answer>") for answer in answers])
    assert not any(score.correct for score in scores) and not list(tmp_path.iterdir())


def test_an_answer_too_costly_to_compute_is_wrong_and_the_next_is_scored(maths):
    answers = ["9^{9^{9^{9}}}", "0.5"]
    scores = maths.score([(HALF, f"<answer>{answer}</answer>") for answer in answers])
    assert [score.correct for score in scores] == [False, True]


def test_a_broken_math_verify_is_an_error_not_a_wrong_answer(task_from, tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('wrong ANTLR')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    task = task_from("math", [{"problem": "?", "answer": "1"}])
    with pytest.raises(UnavailableError, match=r"math-verify cannot start: .*wrong ANTLR"):
        task.score([(HALF, "<answer>0.5</answer>")])
