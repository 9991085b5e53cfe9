"""Pages of what the built `pulse` prints, so that the two cannot drift apart."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from harness import Program, find_program, write_run
from harness.checkpoints import write_safetensors

MARKUP = '</td></svg><script>alert("&amp;")</script> $\\frac{$ _x 重み'


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    write_run(folder / "run", 5, rows=32)
    weights = np.random.default_rng(0).standard_normal(4096, np.float32) * 0.02
    for step in (10, 20):
        tensors = {MARKUP: ("F32", (64, 64), (weights + np.float32(step * 1e-6)).tobytes())}
        write_safetensors(folder / "f32" / f"checkpoint-{step}" / "model.safetensors", tensors)
    link = ("--step-time", "50s", "--size", "7B", "--bandwidth")
    commands = {
        "run": ("analyze", "run"),
        "f32": ("analyze", "f32", "--lr", "1e-6"),
        "still": ("analyze", "run/0", "run/0", "--keep-order"),
        "weights": ("analyze", "run/0", "--lr", "3e-6"),
        "plan": ("plan", "run", *link, "400Mbit/s"),
        "slow": ("plan", "run", *link, "10Mbit/s"),
    }
    pulse = Program(find_program(), folder, folder)
    found = {name: pulse(*command, "--json").stdout for name, command in commands.items()}
    return found | {"text": pulse("analyze", "run").stdout, "pulse": pulse}


def test_a_run(report, printed):
    page, run = report(pipe=printed["run"]), json.loads(printed["run"])
    assert len(page.figures) == 10
    assert run["verdict"]["text"][0] in page.text
    assert page.facts["sparsity, mean"] == "99.00%"
    assert page.facts["patch, mean"] == f"{run['by_k'][0]['bytes']['context'] / 1000:.3g} kB"
    [curve] = page.curves("Sparsity at each step")
    expected = [(step["to"], step["sparsity"]) for step in run["steps"]]
    assert np.array(curve) == pytest.approx(np.array(expected), abs=1e-5)
    assert page.bars("How far weights move")["1"] == ["100.00%"]
    assert page.legend("Patch size over k steps")[-1] == "the paper's"


def test_weights(report, printed):
    page, found = report(pipe=printed["weights"]), json.loads(printed["weights"])
    assert len(page.figures) == 5
    assert page.legend("Typical sparsity") == ["no master weights", "FP32 master weights"]
    assert page.facts["critical size"] == "7.68e-4"
    assert page.facts["frozen in F16"] == f"{found['frozen']['F16']:.2%}"
    assert page.legend("Frozen weights") == ["BF16", "F16", "FP8"]


def test_two_plans(report, printed):
    Path("fast.json").write_text(printed["plan"])
    page = report("fast.json", "-", "--label", "fast", "--label", "slow", pipe=printed["slow"])
    assert page.summary()["bandwidth of each"] == ["400 Mbit/s", "10 Mbit/s"]
    assert page.bars("Sync time")["dense"] == ["560 s", "6.22 h"]
    assert page.legend("Utilisation against bandwidth")[:3] == ["fast", "slow", "PULSE"]
    assert " ".join(json.loads(printed["plan"])["flags"]) in page.text


def test_several_kinds_make_one_page_that_needs_nothing_else(report, printed):
    joined = printed["f32"] + printed["still"] + printed["plan"]
    page = report("--title", MARKUP, pipe=joined)
    headings = [heading.text.strip() for heading in page.root.iter("h2")]
    assert headings == ["Measured sparsity", "Predicted sparsity", "Sync plan"]
    cast = json.loads(printed["f32"])["as_bf16"]["sparsity"]
    assert page.summary()[""] == ["f32, as BF16", "run"]
    assert page.summary()["sparsity, mean"] == [f"{cast:.2%}", "100.00%"]
    assert page.summary()["sparsity as stored"] == ["0.00%", "-"]

    assert page.root.findtext(".//h1") == MARKUP
    assert MARKUP in page.bars("The tensors that change most")
    assert not re.search(r"<(script|img|image|link|iframe)|https?:|@import| src=", page.source)
    ids = [element.get("id") for element in page.root.iter() if element.get("id")]
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()([^")]*)', page.source)) <= {f"#{id}" for id in ids}


def test_a_pipe_without_json_says_what_went_wrong(report, printed):
    assert "with --json" in report(pipe=printed["text"], status=1)
    failed = printed["pulse"]("analyze", "absent", "--json", status=1)
    assert "the pipe is empty" in report(pipe=failed.stdout, status=1)
    assert re.search("pulse failed: .*absent", report(pipe=failed.stderr, status=1))
    assert "line 1: not valid JSON" in report(pipe=printed["run"][:-50], status=1)
    assert "line 2: not valid JSON" in report(pipe=printed["run"] + printed["run"][:50], status=1)
    assert not Path("report.html").exists()


def test_a_damaged_report_names_the_key(report, printed):
    run = json.loads(printed["run"])
    run["steps"][2]["bytes"]["paper"] = "many"
    assert "steps[2].bytes.paper must be a number" in report(pipe=json.dumps(run), status=1)
    del run["verdict"]
    assert "line 1: verdict is missing" in report(pipe=json.dumps(run), status=1)
