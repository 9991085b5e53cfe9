"""`pulse publish` of many checkpoints."""

import shutil

import pytest

from harness import files_of


@pytest.fixture
def save(run, tmp_path):
    """Saves checkpoints as a trainer does, and returns all that there are, in a shell's order."""

    def save_steps(**checkpoints):
        for name, number in checkpoints.items():
            folder = tmp_path / "out" / name.replace("at", "checkpoint-")
            shutil.copytree(run[number], folder, dirs_exist_ok=True)
        return sorted(tmp_path.glob("out/*"))

    return save_steps


def outcomes(lines):
    return [(line["step"], line["version"], line["skipped"]) for line in lines]


def test_checkpoints_go_in_step_order_and_only_once(pulse, save, run, tmp_path):
    first = pulse.lines("publish", *save(at9=0, at10=1, at100=2), "s")
    assert outcomes(first) == [(9, 0, False), (10, 1, False), (100, 2, False)]
    assert [line["full"] for line in first] == [True, False, False]
    again = pulse.lines("publish", *save(at200=3), "s", "--state", "another-machine")
    assert outcomes(again) == [(9, 0, True), (10, 1, True), (100, 2, True), (200, 3, False)]
    before = files_of(tmp_path / "s")
    assert pulse("publish", "--threads", 1, *save(), "--quiet", "s").stdout.count("skipped") == 4
    assert files_of(tmp_path / "s") == before
    pulse("pull", "s", "got", "--step", 10)
    assert files_of(tmp_path / "got") == files_of(run[1])


def test_other_weights_under_a_known_step_are_published_and_the_newest_stays_last(pulse, save):
    pulse("publish", *save(at1=0, at2=1, at3=2), "s")
    lines = pulse.lines("publish", *save(at2=5), "s")
    assert outcomes(lines) == [(1, 0, True), (2, 3, False), (3, 4, False)]
    assert all(line["skipped"] for line in pulse.lines("publish", *save(), "s"))


def test_a_half_written_checkpoint_stops_it_after_the_earlier_ones(pulse, save):
    checkpoints = save(at1=0, at2=1, at3=2)
    (checkpoints[2] / "model.safetensors").write_bytes(
        (checkpoints[2] / "model.safetensors").read_bytes()[:9999]
    )
    assert "truncated" in pulse.fails("publish", *checkpoints, "s", code="corrupt")
    assert outcomes(pulse.lines("publish", *save(at3=2), "s"))[1:] == [(2, 1, True), (3, 2, False)]


def test_mistakes_publish_nothing(pulse, save, run, tmp_path):
    checkpoints = save(at1=0, at2=1, at3=2)
    before = files_of(tmp_path)
    assert "must be the stream" in pulse.fails("publish", *checkpoints, status=2)
    assert "must be the stream" in pulse.fails("publish", *checkpoints[:2], status=2)
    assert files_of(tmp_path) == before
    assert "one step" in pulse.fails("publish", *checkpoints, "s", "--step", 4, status=2)
    assert "both have step 1" in pulse.fails("publish", *checkpoints, checkpoints[0], "s", status=2)
    assert "does not state" in pulse.fails("publish", *checkpoints, run[4], "s", status=2)
    assert "does not exist" in pulse.fails("publish", *checkpoints, "out/checkpoint-4", "s")
    assert "bfloat16" in pulse.fails("publish", *checkpoints, "s", "--dtype", "int8", status=2)
    unlabelled = [shutil.copytree(run[0], tmp_path / name) for name in ("v10", "v9")]
    assert "list them in order" in pulse.fails("publish", *unlabelled, "s", status=2)
    assert not (tmp_path / "s/versions").exists()
