"""What LoCo and `pulse-rl` stored in the first release. test_formats.py has the core's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch_processes import run_ranks

import pulse_rl
from golden import adapter_run, loco_round
from harness import files_of
from pulse_rl import _core
from pulse_rl.__main__ import main
from pulse_rl._rl.checkpoints import Checkpoints
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.config import load_config
from pulse_rl._rl.roles.training.used_groups import read_used_groups
from pulse_rl._rl.roles.validating.checker import Checker
from pulse_rl._rl.roles.validating.downloader import Download
from pulse_rl._rl.roles.verdicts import Scores, add_up, read_verdict
from pulse_rl._rl.roles.windows import WindowFeed
from pulse_rl._rl.rollouts import Sampler

GOLDEN = Path(__file__).parents[1] / "golden/v1-rl"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def raise_format(file):
    if file.suffix == ".pt":
        torch.save(torch.load(file) | {"format": 200}, file)
    else:
        first, _, rest = file.read_text().partition("\n")
        file.write_text(json.dumps(json.loads(first) | {"format": 200}) + "\n" + rest)


@pytest.mark.parametrize("with_stored_messages", [False, True])
def test_loco_takes_its_next_round_bit_for_bit(with_stored_messages):
    found = run_ranks(2, loco_round.resume, GOLDEN / "loco", with_stored_messages)
    assert found == json.loads((GOLDEN / "loco/next_round.json").read_text())


def test_a_training_run_goes_on(copy):
    assert main(["train", "--output=run", "--steps=4"]) == 0
    lines = (copy / "run/log.jsonl").read_text().splitlines()
    assert lines[1:-1] == (GOLDEN / "run/log.jsonl").read_text().splitlines()[1:]

    # The step reuses the saved batch, and moves by the saved moments. Processors round differently.
    line, expected = json.loads(lines[-1]), json.loads((copy / "step-4.json").read_text())
    for key in ("step", "reward", "response_tokens", "loss", "grad_norm"):
        assert line[key] == pytest.approx(expected[key], rel=1e-3), key
    weights = load_file(copy / "run/checkpoint-4/model.safetensors")
    torch.testing.assert_close(weights, load_file(copy / "step-4.safetensors"), rtol=0, atol=1e-5)


def test_an_adapters_run_goes_on():
    folder, learner = GOLDEN.with_name("v1-adapter"), adapter_run.make_learner(GOLDEN / "model")
    Checkpoints(folder).load(2, learner)
    learner.step(adapter_run.BATCH)
    merged = learner.policy.working.model.layers.state_dict()
    torch.testing.assert_close(merged, load_file(folder / "step-3.safetensors"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("file", ["run/log.jsonl", "run/checkpoint-3/optimizer.pt"])
def test_a_run_of_a_later_format_is_refused_and_left_alone(copy, capsys, file):
    raise_format(copy / file)
    before = files_of(copy)
    assert main(["train", "--output=run", "--steps=4"]) == 1
    assert "upgrade" in capsys.readouterr().err
    assert files_of(copy).items() >= before.items()


def test_the_roles_records_are_read_and_their_rollouts_pass_again(copy):
    config = load_config(copy / "roles/run.toml")
    settings, bucket = config.settings, Bucket(config.bucket, poll=1)
    (worker,), (validator,) = config.public_keys("workers"), config.public_keys("validators")
    feed = WindowFeed(bucket, config.public_keys("trainer"))
    feed.refresh()
    window, upload_id, task = feed.open[0], layout.UploadId(0, worker), config.load_task()
    assert window.rules.task_sha256 == task.sha256()

    stored = read_verdict(bucket, window.run, validator, upload_id)
    body = bucket.get(layout.upload(upload_id), stored.bytes)
    assert body == bucket.get(layout.accepted(validator, upload_id, stored.sha256), stored.bytes)
    served = replace(settings.model, weights=window.rules.weights)
    policy = Policy(config.model_name_or_path(), served, trainable=False)
    sampler = Sampler(policy.working, policy.tokenizer, task, settings.sampling)
    checker = Checker(settings.validator, settings.tolerances, lambda _: sampler)
    again = checker.check(Download(window, worker, len(body), body)).verdict
    assert (again.sha256, again.accepted, again.rejected) == (stored.sha256, 16, 0)
    assert [(g.group, g.rewards, g.correct) for g in again.groups] == [
        (g.group, g.rewards, g.correct) for g in stored.groups
    ]
    assert (stored.accepted, stored.rejected) == (16, 0)

    scores = bucket.read(Scores, layout.scores(validator), [validator])
    assert scores.workers == add_up({}, [stored])
    used = read_used_groups(copy / "roles/state/trainer/used.json")
    assert used == (window.run, {(0, worker, group): 1 for group in range(4)})


def test_the_roles_refuse_a_later_format(copy):
    pulse_rl.keygen("key")
    key, bucket = _core.SigningKey.load("key"), Bucket("roles/bucket", poll=1)
    bucket.put(layout.window(2), key.seal('{"format":200,"kind":"window"}'))
    with pytest.raises(pulse_rl.UnsupportedError, match="upgrade"):
        WindowFeed(bucket, [key.public_key()]).refresh()
    raise_format(used := copy / "roles/state/trainer/used.json")
    with pytest.raises(pulse_rl.UnsupportedError, match="upgrade"):
        read_used_groups(used)


def test_a_report_plots_the_stored_log_and_analyses(copy, capsys):
    reports = sorted(copy.glob("reports/*.json"))
    assert main(["report", "run", *map(str, reports)]) == 0
    page = (copy / "report.html").read_text()
    assert page.count("<section") == 4 and "Sync time" in page
    for file in reports:
        raise_format(file)
        assert main(["report", str(file)]) == 1
        assert "upgrade" in capsys.readouterr().err
