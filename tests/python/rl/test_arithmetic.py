import random
from collections import Counter

import pytest

from pulse_rl._rl.settings import SettingError
from pulse_rl._rl.tasks import Problem
from pulse_rl._rl.tasks.arithmetic import Arithmetic
from pulse_rl._rl.tasks.split import split_problems


@pytest.mark.parametrize(
    ("response", "reward", "correct"),
    [
        ("12\n", 1, True),
        (" 12", 1, True),
        ("12+", 0.85, True),
        ("123", 0.3, False),
        ("1 2", 0.15, False),
        ("", 0, False),
        ("x12", 0, False),
    ],
)
def test_rewards(response, reward, correct):
    (score,) = Arithmetic().score([(Problem("7+5=", "12"), response)])
    assert (score.reward, score.correct) == (pytest.approx(reward), correct)


def test_every_answer_is_right_and_fits_a_response():
    task = Arithmetic()
    for problem in (*task.train, *task.validation):
        question = problem.prompt.split("\n")[1].removesuffix("=")
        assert problem.answer == str(eval(question))
        assert len(problem.answer) < task.max_new_tokens


def test_the_split_is_stratified_and_ignores_the_order_and_repeats():
    sizes = {"algebra": 600, "geometry": 300, "counting": 100}
    problems = [Problem(f"{s} {i}", subject=s) for s, size in sizes.items() for i in range(size)]
    train, validation = split_problems(problems, 50, default_size=500)
    assert Counter(p.subject for p in validation) == {"algebra": 30, "geometry": 15, "counting": 5}
    assert sorted(p.prompt for p in train + validation) == sorted(p.prompt for p in problems)

    shuffled = random.Random(0).sample(problems * 2, 2000)
    train_again, validation_again = split_problems(shuffled, 50, default_size=500)
    assert validation_again == validation
    assert set(train_again) == set(train)


def test_a_split_must_leave_something_to_train_on():
    with pytest.raises(SettingError, match="leaves none of 400"):
        Arithmetic(400)
