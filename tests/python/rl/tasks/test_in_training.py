"""`pulse-rl train` on a task file, and the report of the log that it really writes."""

import json

import pytest
from report.pages import Page

from pulse_rl.__main__ import main

from ..tiny_policy import save_tiny_policy, tiny_config
from ..train.runs import arguments, train

ROWS = [
    {"problem": f"{n}+1", "answer": n + 1, "text": f"{n}+1", "test_list": [f"assert f() == {n}"]}
    for n in range(8)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = tiny_config()
    config.max_position_embeddings = 512
    return save_tiny_policy(tmp_path_factory.mktemp("model"), config)


@pytest.fixture
def flags(tmp_path):
    data = tmp_path / "problems.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    small = ["--prompts=1", "--rollouts=2", "--max-new-tokens=4", "--validation-size=1"]
    return [f"--data={data}", *small, "--steps=2", "--save-every=0"]


def test_digits_earn_nothing_as_code(model, flags, tmp_path, bubblewrap):
    lines = train(model, tmp_path / "run", "--task=code", *flags)
    assert [(line["step"], line["reward"]) for line in lines[1:]] == [(1, 0), (2, 0)]


def test_a_bad_line_stops_the_command(model, flags, tmp_path, capsys):
    with (tmp_path / "problems.jsonl").open("a") as file:
        file.write("{}\n")
    assert main(arguments(model, tmp_path / "run", "--task=math", *flags)) == 1
    assert "problems.jsonl, line 9: needs 'problem'" in capsys.readouterr().err


def test_the_report_plots_what_the_trainer_logs(model, flags, tmp_path):
    train(model, tmp_path / "run", "--task=math", f"--publish={tmp_path / 'stream'}", *flags)
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "run.html")]) == 0
    page = Page((tmp_path / "run.html").read_text(encoding="utf-8"))
    assert page.facts["last step"] == "2"
    assert ", ".join(page.figures) == (
        "Reward, pass@1, Weight sparsity, Gradient sparsity, Patch size, Correct responses, "
        "Response length, Loss, Gradient norm, Time"
    )
