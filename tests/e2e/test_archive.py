"""`pulse publish` of many checkpoints."""

import shutil

import pytest

from harness import files_of, write_safetensors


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


def test_a_run_that_was_stopped_after_filling_in_a_step_is_finished(pulse, save):
    first, last = save(at1=0, at3=2)
    pulse("publish", first, last, "s")
    pulse("publish", *save(at2=1)[:2], "s")
    lines = pulse.lines("publish", *save(), "s")
    assert outcomes(lines) == [(1, 0, True), (2, 2, True), (3, 3, False)]


def test_a_checkpoint_that_a_revert_has_undone_is_not_published_again(pulse, save):
    pulse("publish", *save(at10=0, at20=1, at30=2, at40=3), "s")
    pulse("revert", "s", 1)
    assert all(line["skipped"] for line in pulse.lines("publish", *save(), "s"))
    for saved, newest_step in (({"at5": 4}, 20), ({"at30": 5}, 30), ({}, 30), ({"at50": 6}, 50)):
        pulse("publish", *save(**saved), "s")
        assert pulse.lines("log", "s")[-1]["step"] == newest_step
    assert [entry["step"] for entry in pulse.lines("log", "s")[4:]] == [20, 5, 20, 30, 50]


@pytest.mark.parametrize("name", ["{}", "epoch_{}/hf/", "epoch0globalstep{:02}"])
def test_names_that_state_no_step_go_by_their_numbers(pulse, run, tmp_path, name):
    paths = [f"out/{name.format(number)}" for number in (0, 1, 9, 10, 100)]
    for checkpoint, path in zip(run, paths, strict=False):
        shutil.copytree(checkpoint, tmp_path / path)
    (tmp_path / "out/best").symlink_to(tmp_path / paths[2])
    lines = pulse.lines("publish", "out/best/", *(paths[n] for n in (3, 1, 4, 0, 2)), "s")
    assert [line["checkpoint"] for line in lines] == paths


def test_a_link_to_one_of_the_checkpoints_is_left_out(pulse, save, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/checkpoint-last").symlink_to("checkpoint-2")
    lines = pulse.lines("publish", *save(at1=0, at2=1), "s")
    assert outcomes(lines) == [(1, 0, False), (2, 1, False)]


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
    (begun := tmp_path / "out/checkpoint-5").mkdir()
    assert "must be the stream" in pulse.fails("publish", *checkpoints, f"{begun}/", status=2)
    assert files_of(tmp_path) == before
    assert "one step" in pulse.fails("publish", *checkpoints, "s", "--step", 4, status=2)
    twin = shutil.copytree(run[4], tmp_path / "other/checkpoint-1")
    assert "both have step 1" in pulse.fails("publish", *checkpoints, twin, "s", status=2)
    assert "does not state" in pulse.fails("publish", *checkpoints, run[4], "s", status=2)
    assert "does not exist" in pulse.fails("publish", *checkpoints, "out/checkpoint-4", "s")
    assert "bfloat16" in pulse.fails("publish", *checkpoints, "s", "--dtype", "int8", status=2)
    cast = "--dtype", "float16", "--keep-dtype", "*.0.weight", "--keep-dtype", "weight"
    assert "matches 'weight'" in pulse.fails("publish", *checkpoints, "s", *cast, status=2)
    shards = [tmp_path / f"one/model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for shard in shards:
        write_safetensors(shard, {shard.stem: ("U8", [1], b"1")})
    assert "give its folder" in pulse.fails("publish", *shards, "s", status=2)
    unlabelled = [shutil.copytree(run[0], tmp_path / name) for name in ("v10", "final", "v9")]
    assert "list them in order" in pulse.fails("publish", *unlabelled, "s", status=2)
    assert not (tmp_path / "s/versions").exists()
