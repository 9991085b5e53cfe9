"""Undoing a bad step, and seeing which step was bad."""

import json

import numpy as np
import pytest

import pulse_rl
from harness import files_of, write_safetensors


def test_a_revert_is_a_patch_that_workers_and_the_trainer_go_on_from(pulse, publish, run, tmp_path):
    pulse("keygen", "key")
    options = "--key", "key", "--codec", "values", "--sha256"
    for number, checkpoint in enumerate(run[:4]):
        publish([checkpoint], *options, "--step", 10 * number, "--metadata", f"n={number}")
    pulse("pull", "s", "out")
    assert "signed" in pulse.fails("revert", "s", 1, status=2)
    assert "no version 9" in pulse.fails("revert", "s", 9, "--key", "key", code="not_found")

    got = pulse.json("revert", "s", 1, "--key", "key")
    assert (got["version"], got["reverts_to"], got["step"], got["metadata"]) == (
        4,
        1,
        10,
        {"n": "1"},
    )
    assert (got["full"], got["codec"]) == (False, "values") and got["sha256"] and got["ratio"] > 10
    assert pulse.json("pull", "s", "out", "--trust", "key.pub")["patches"] == 1
    assert files_of(tmp_path / "out") == files_of(run[1])
    assert "reverts to 1" in pulse("log", "s").stdout
    assert not publish(run[2:3], *options)[0]["full"]

    pulse("pin", "s", 0, "first", "--key", "key")
    assert pulse.json("revert", "s", "first", "--key", "key")["reverts_to"] == 0
    assert pulse.json("verify", "s")["restored"] == 7


def test_only_a_trusted_version_that_can_be_restored_is_put_back(pulse, publish, run):
    publish(run[:3], "--anchor-every", 2)
    pulse("keygen", "key")
    assert "not signed" in pulse.fails("revert", "s", 1, "--key", "key", code="untrusted")
    pulse("gc", "s", "--keep-versions", 1, "--keep-anchors", 1)
    assert "garbage collection" in pulse.fails("revert", "s", 1, code="not_found")
    assert len(pulse.lines("log", "s")) == 3


@pytest.mark.slow
def test_a_running_trainer_is_stopped_only_with_takeover(pulse, run, tmp_path):
    with pulse_rl.Publisher(tmp_path / "s") as trainer:
        for checkpoint in run[:2]:
            trainer.publish_checkpoint(checkpoint)
        assert "would undo the revert" in pulse.fails("revert", "s", 0, code="fenced")
        trainer.publish_checkpoint(run[2])
        assert pulse_rl.revert(tmp_path / "s", step=0, takeover=True).reverts_to == 0
        with pytest.raises(pulse_rl.FencedError):
            trainer.publish_checkpoint(run[3])
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[0])


def test_the_log_and_the_publisher_say_which_version_turned_nan(pulse, tmp_path):
    weights, warnings = np.linspace(1, 2, 5000, dtype=np.float32), []
    for change in ({}, {1: np.nan, 7: -np.inf}, {2: 3}):
        weights[list(change)] = list(change.values())
        write_safetensors(
            tmp_path / "c/model.safetensors", {"w": ("F32", [5000], weights.tobytes())}
        )
        warnings.append(pulse("publish", "c", "s").stderr)
    pulse("revert", "s", 0)
    assert ["2 of the weights turned NaN" in text for text in warnings] == [False, True, False]
    counts = [entry["non_finite"] for entry in pulse.lines("log", "s")]
    assert [(count["turned"], count["held"]) for count in counts] == [
        (0, 0),
        (2, 2),
        (0, 2),
        (0, 0),
    ]
    assert ["NaN" in line for line in pulse("log", "s").stdout.splitlines()[2:]] == [
        False,
        True,
        True,
        False,
    ]
    assert json.loads((tmp_path / "s/versions/000000000003.json").read_text())["format"] == 1
