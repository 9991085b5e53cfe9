"""A user's task through the roles, and what the run then shows of itself."""

import json
import re

import pytest

from pulse_rl.__main__ import main
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._report.inputs import read_datasets
from pulse_rl._report.training import training_section

REWARD = """
def digits(completions, weight):
    if any(text.startswith("*") for text in completions):
        raise ValueError("a star")
    return [w * sum(map(str.isdigit, text)) / 3 for text, w in zip(completions, weight)]
"""


@pytest.fixture
def own(cluster):
    rows = [{"prompt": f"{a}+{a}=", "weight": 1} for a in range(20)]
    (cluster.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (cluster.folder / "mine.py").write_text(REWARD)
    cluster.settings |= {"task.data": "rows.jsonl", "task.reward": "mine:digits"}
    cluster.settings |= {"sampling.max_new_tokens": 3, "trainer.eval_every": 2}
    return cluster


def printed(cluster, capsys, *flags):
    assert main(["rollouts", str(cluster.config().file), *flags]) == 0
    return capsys.readouterr().out


def test_a_run_logs_pass_at_1_and_prints_its_rollouts(own, capsys, caplog):
    own.settings["sampling.rollouts"] = 32
    own.start("worker", changes={"task.reward": "absent:digits"})
    trainer = own.start("validator", "trainer")
    own.run_until(lambda: trainer.step == 4)
    window = own.run_until(lambda: (w := own.newest_window()).step == 4 and w, "trainer")
    own.upload(window, "worker", b"\x1b[2Jjunk")
    own.verdict_on(window, "worker")

    section = training_section(read_datasets([str(own.folder / "state/trainer")], None))
    steps = {plot.title: [x for x, _ in plot.curves[0].points] for plot in section.charts}
    assert steps["pass@1"] == [0, 2, 4] and steps["Reward"] == [1, 2, 3, 4]
    assert steps["Patch size"][:3] == [1, 2, 3]

    *groups, junk = map(json.loads, printed(own, capsys, "--all", "--json").splitlines())
    assert len(groups) == 16 and all(group["verdicts"][0]["accepted"] for group in groups)
    rollouts = [rollout for group in groups for rollout in group["rollouts"]]
    for one in rollouts:
        fails = one["text"].startswith("*")
        assert one["reward"] == (0 if fails else sum(map(str.isdigit, one["text"])) / 3)
        assert (one["correct"], "ValueError: a star" in one["error"]) == (one["reward"] == 1, fails)
    assert any(one["error"] for one in rollouts) and any(one["correct"] for one in rollouts)
    assert re.search(
        r"the reward failed on \d+ rollouts of worker .* ValueError: a star", caplog.text
    )
    assert (junk["group"], junk["verdicts"][0]["reason"]) == (None, "malformed")
    assert printed(own, capsys) == printed(own, capsys, "--all", "--rejected")
    text = printed(own, capsys, "--window=0", "--worker", own.public("worker")[:6])
    assert repr(groups[0]["prompt"]) in text and text.count("accepted by validator") == 4


def test_a_validator_with_another_reward_is_told_before_it_judges(own):
    own.start("worker", "trainer")
    assert own.nodes["worker"].work()
    (own.folder / "other.py").write_text(REWARD.replace("/ 3", "/ 4"))
    validator = own.start("validator", changes={"task.reward": "other:digits"})
    with pytest.raises(InvalidArgumentError, match="other:digits is not the trainer's reward"):
        validator.work()
    assert own.bucket().keys("validators/" + own.public("validator") + "/verdicts/") == []
    stored = [own.bucket().get(key, 1 << 24) for key in own.bucket().keys("")]
    assert not any(b"a star" in body for body in stored)
