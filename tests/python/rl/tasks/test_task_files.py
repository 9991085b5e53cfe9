"""Problems from files and data sets, and their split."""

import gzip
import json
import re
from collections import Counter

import pytest

from pulse_rl import CorruptError, InvalidArgumentError, NotFoundError
from pulse_rl._rl.settings import TaskSettings
from pulse_rl._rl.tasks import load_task

MATH = [
    {"problem": "Halve π.", "type": "Geometry", "solution": r"It is $\boxed{\frac{\pi}{2}}$."},
    {"problem": "Add 2\nand 3.", "type": "Algebra", "solution": r"Not \boxed{4}, but $\boxed 5$."},
    {"problem": "List it.", "type": "Algebra", "solution": r"So \fbox{\{1, 2\}}"},
]
MBPP = {"task_id": 1, "text": "Double it.", "test_list": ["assert twice(2) == 4"]}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in MATH)


@pytest.mark.parametrize("name", ["task.jsonl", "task.jsonl.gz"])
def test_a_file_past_the_limit_is_refused(task_from, monkeypatch, name):
    monkeypatch.setattr("pulse_rl._json_file._MAX_BYTES", 1000)
    data = (LINES * 20).encode()
    with pytest.raises(InvalidArgumentError, match="holds over 1 GiB"):
        task_from("math", gzip.compress(data) if name.endswith(".gz") else data, name)


def test_deep_nesting_is_refused_with_its_line(task_from):
    with pytest.raises(CorruptError, match="line 4: not valid JSON: it is nested too deeply"):
        task_from("math", (LINES + "[" * 100_000).encode())


def test_answers_come_from_the_last_box_of_a_solution(task_from):
    found = {
        (p.prompt.split("\n\n")[0], p.answer, p.subject) for p in task_from("math", MATH).train
    }
    assert found == {
        ("Halve π.", r"\frac{\pi}{2}", "Geometry"),
        ("Add 2\nand 3.", "5", "Algebra"),
        ("List it.", r"\{1, 2\}", "Algebra"),
    }


@pytest.mark.parametrize(
    ("given", "answer"),
    [("$x+1$", "x+1"), (0, "0"), (1e-7, "0.0000001"), (None, "9"), (float("nan"), "9")],
)
def test_an_answer_column_comes_before_the_solution(task_from, given, answer):
    row = {"problem": "?", "answer": given, "solution": r"\boxed{9}"}
    assert task_from("math", [row]).train[0].answer == answer


SAVED = {
    "bom": LINES.encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n" + LINES.replace("\n", " \n\n")).encode(),
    "no last newline": LINES.strip().encode(),
    "joined files": b"".join(line.encode("utf-8-sig") for line in LINES.splitlines(True)),
    "one list": json.dumps(MATH, indent=2).encode(),
    "indented": "\n".join(json.dumps(row, indent=2) for row in MATH).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_same_problems(task_from, form):
    assert task_from("math", SAVED[form]).train == task_from("math", MATH).train


def test_a_file_may_be_compressed(task_from):
    packed = task_from("math", gzip.compress(LINES.encode()), "task.jsonl.gz")
    assert packed.train == task_from("math", MATH).train


@pytest.mark.parametrize(
    ("task", "line", "cause"),
    [
        ("math", b'{"problem": "?" "answer": "1"}', "Expecting ',' delimiter at column 17"),
        ("math", b'{"problem": "?", "answer": "1"', "it is cut short"),
        ("math", b'{"problem": "?", "answer": "1', "it is cut short"),
        ("math", b'{"problem": "caf\xe9", "answer": "1"}', "not UTF-8"),
        ("math", b'"text"', "must be a JSON object"),
        ("math", b'{"question": "?"}', "needs 'problem', and has 'question'"),
        ("math", b'{"problem": "?", "answer": " "}', "needs 'answer' or 'solution'"),
        ("math", b'{"problem": "?", "answer": [1]}', "'answer' must be text"),
        ("math", b'{"problem": "?", "solution": "It is 1."}', "no complete \\boxed"),
        ("math", rb'{"problem": "?", "answer": "\frac12"}', r"which JSON must spell \\frac"),
        ("math", rb'{"problem": "\ud83d", "answer": "1"}', "half a character"),
        ("code", b'{"text": "?", "test_list": []}', "needs 'test_list'"),
        ("code", b'{"text": "?", "test_list": [1]}', "must be a list of strings"),
        ("code", b'{"text": "?", "test_list": ["assert f("]}', "test 1 is not valid Python"),
        ("code", b'{"text": "?", "test_list": ["f() == 1"]}', "test 1 has no assert"),
        ("code", b'{"text": "?", "test_list": ["import numpy; assert f()"]}', "imports numpy"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(task_from, task, line, cause):
    good = json.dumps(MATH[0] if task == "math" else MBPP).encode()
    with pytest.raises(CorruptError, match=rf"task.jsonl, line 3: .*{re.escape(cause)}"):
        task_from(task, b"\r\n".join([good, b"", line, good]))


def test_flaws_that_leave_a_problem_usable_or_empty_are_warned_of(task_from, caplog):
    rows = [{"problem": "2 \times 3", "answer": "6"}, {"problem": "?", "solution": r"\boxed{}"}]
    assert [problem.answer for problem in task_from("math", rows).train] == ["6"]
    assert r"line 1: 'problem' has \times, which JSON must spell \\times" in caplog.text
    assert "line 2: left out" in caplog.text


def test_data_that_is_absent_or_misplaced_is_refused(task_from, tmp_path):
    with pytest.raises(CorruptError, match="holds no problems"):
        task_from("math", b"\n")
    with pytest.raises(NotFoundError, match="there is no file"):
        load_task(TaskSettings("math", str(tmp_path / "absent.jsonl")))
    with pytest.raises(InvalidArgumentError, match="data is needed"):
        load_task(TaskSettings("code"))
    with pytest.raises(InvalidArgumentError, match="data needs the task math or code"):
        load_task(TaskSettings("arithmetic", "some.jsonl"))
    with pytest.raises(InvalidArgumentError, match="data_split is for data sets"):
        task_from("math", MATH, data_split="test")


def test_the_split_is_stratified_and_ignores_order_and_repeats(task_from):
    subjects = ["a"] * 60 + ["b"] * 30 + ["c"] * 10
    rows = [{"problem": f"{n}?", "answer": n, "subject": s} for n, s in enumerate(subjects)]
    task = task_from("math", rows, validation_size=None)
    assert Counter(problem.subject for problem in task.validation) == {"a": 12, "b": 6, "c": 2}
    again = task_from("math", rows[::-1] + rows, validation_size=20)
    assert again.validation == task.validation
    assert set(again.train) == set(task.train) and not set(task.train) & set(task.validation)
    with pytest.raises(InvalidArgumentError, match="leaves none of 100"):
        task_from("math", rows, validation_size=100)


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets
    import huggingface_hub.constants

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def write_as_on_the_hub(datasets, folder, configs):
    """Parquet files, and a card that lists them. `configs` maps a name to each split's rows."""
    card = []
    for name, splits in configs.items():
        for split, rows in splits.items():
            datasets.Dataset.from_list(rows).to_parquet(folder / name / f"{split}.parquet")
        files = [{"split": split, "path": f"{name}/{split}.parquet"} for split in splits]
        card.append({"config_name": name, "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")


def train_of(task, data, **settings):
    return load_task(TaskSettings(task, str(data), validation_size=0, **settings)).train


def test_a_data_set_in_the_form_of_math(datasets, task_from, tmp_path):
    folder, spare = tmp_path / "math", [MATH[0] | {"solution": "No box."}]
    configs = {"geometry": {"train": MATH[:1], "test": spare}, "algebra": {"train": MATH[1:]}}
    write_as_on_the_hub(datasets, folder, configs)
    expected = task_from("math", MATH).train
    assert train_of("math", folder, data_config="algebra, geometry") == expected
    assert len(train_of("math", folder / "algebra" / "train.parquet")) == 2
    with pytest.raises(InvalidArgumentError, match=r"geometry.*algebra"):
        train_of("math", folder)
    with pytest.raises(InvalidArgumentError, match=r"names 'dev', but .* has only train, test"):
        train_of("math", folder, data_config="geometry", data_split="dev")
    with pytest.raises(CorruptError, match=r"\(geometry\), split test, index 0: there is no"):
        train_of("math", folder, data_config="geometry", data_split="test")


def test_a_data_set_saved_to_disk(datasets, task_from, tmp_path):
    rows = datasets.Dataset.from_list(MATH)
    rows.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(test=rows).save_to_disk(tmp_path / "several")
    expected = task_from("math", MATH).train
    assert train_of("math", tmp_path / "one") == expected
    assert train_of("math", tmp_path / "several", data_split="test") == expected


def test_a_data_set_in_both_forms_of_mbpp(datasets, bubblewrap, tmp_path):
    full = MBPP | {"test_setup_code": "", "challenge_test_list": []}
    tree = full | {"text": "Plant it.", "test_setup_code": "a = Node() \r\nb = Node()"}
    sanitized = {"prompt": "?", "test_imports": ["import math"], "test_list": MBPP["test_list"]}
    configs = {"full": {"train": [full], "test": [tree]}, "sanitized": {"train": [sanitized]}}
    write_as_on_the_hub(datasets, tmp_path / "mbpp", configs)
    both = train_of("code", tmp_path / "mbpp", data_config="full", data_split="train+test")
    assert {problem.setup for problem in both} == {"", "a = Node() \nb = Node()"}
    [problem] = train_of("code", tmp_path / "mbpp", data_config="sanitized")
    assert (problem.setup, problem.tests) == ("import math", ("assert twice(2) == 4",))


def test_a_name_on_the_hub_that_cannot_be_had_is_named(datasets):
    with pytest.raises(InvalidArgumentError, match="cannot load the data set nobody/nothing"):
        train_of("math", "nobody/nothing")
