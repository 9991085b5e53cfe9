"""publish, pull, log and verify on a stream in a folder."""

import shutil
import time

import pytest

from harness import files_of, flip_bit, write_run


def test_each_version_comes_back_byte_for_byte(pulse, run, tmp_path):
    for version, checkpoint in enumerate(run[:3]):
        sent = pulse.json("publish", checkpoint, "s")
        got = pulse.json("pull", "s", "out")
        assert files_of(tmp_path / "out") == files_of(checkpoint)
        assert sent["version"] == got["version"] == version
        assert sent["full"] == (version == 0)
        assert sent["digest"] == got["digest"] == pulse.json("verify", checkpoint)["digest"]
    assert (got["anchor"], got["patches"]) == (None, 1)
    assert got["share_changed"] == sent["share_changed"] == pytest.approx(0.01, 0.01)
    assert 0 < got["downloaded_bytes"] < sent["dense_bytes"] / 50
    phases = {key.removesuffix("_seconds") for key in got if key.endswith("_seconds")}
    assert phases == {"plan", "download", "apply", "commit", "exec", "lag"}
    assert pulse.json("verify", "out")["version"] == 2


def test_results_read_well(pulse, run):
    assert "version 0 (step 5): full copy" in pulse("publish", run[0], "s", "--step", 5).stdout
    assert "version 1 (step 6): 1.00% changed" in pulse("publish", run[1], "s").stdout
    assert "version 1 (step 6): from anchor 0, 1 patch," in pulse("pull", "s", "out").stdout
    assert "already there" in pulse("pull", "s", "out").stdout
    assert "version 1 is intact" in pulse("verify", "out").stdout
    assert "is sound: 2 versions" in pulse("verify", "s").stdout
    rows = [line.split() for line in pulse("log", "s").stdout.splitlines()[2:]]
    assert [(row[0], row[1], row[3]) for row in rows] == [("0", "5", "-"), ("1", "6", "1.00%")]


def test_log_gives_what_was_published(pulse, run):
    options = ["--metadata", "loss=a=b", "--metadata", "run=", "--codec", "values", "--sha256"]
    sent = [pulse.json("publish", checkpoint, "s", *options) for checkpoint in run[:3]]
    log = pulse.lines("log", "s")
    for entry, receipt in zip(log, sent, strict=True):
        assert all(entry[key] == receipt[key] for key in entry.keys() & receipt.keys())
        assert entry["metadata"] == {"loss": "a=b", "run": ""}
        assert len(entry["sha256"]) == 64
        assert entry["time"] == pytest.approx(time.time(), abs=600)
    assert log[2]["codec"] == "values"
    assert pulse.lines("log", "s", "--last", 2) == log[1:]


def test_any_version_can_be_pulled_forwards_or_back(pulse, run, publish, tmp_path):
    publish(run[:5])
    for version in (3, 1, 4, 0):
        assert pulse.json("pull", "s", "out", "--version", version)["version"] == version
        assert files_of(tmp_path / "out") == files_of(run[version])
    assert "5" in pulse.fails("pull", "s", "out", "--version", 5, code="not_found")
    assert "99" in pulse.fails("pull", "s", "out", "--step", 99, code="not_found")
    assert files_of(tmp_path / "out") == files_of(run[0])


def test_a_new_reader_starts_from_the_newest_anchor(pulse, run, publish):
    sent = publish(run, "--anchor-every", 3)
    assert [
        receipt["version"] for receipt in sent if receipt["starts_anchor"] or receipt["full"]
    ] == [
        0,
        3,
        6,
    ]
    got = pulse.json("pull", "s", "out")
    assert (got["anchor"], got["patches"]) == (6, 1)


def test_an_anchor_or_a_full_version_can_be_asked_for(pulse, run):
    for checkpoint, flags in zip(run, [[], [], ["--anchor"], ["--full"]], strict=False):
        pulse("publish", checkpoint, "s", *flags)
    log = pulse.lines("log", "s")
    assert [entry["full"] for entry in log] == [True, False, False, True]
    assert [bool(entry["anchor_bytes"]) for entry in log[1:3]] == [False, True]


@pytest.mark.parametrize("seeded", [0, 2, 3])
def test_a_seed_saves_the_anchor(pulse, run, publish, tmp_path, seeded):
    publish(run[:4])
    before = files_of(run[seeded])
    got = pulse.json("pull", "s", "out", "--seed", run[seeded])
    assert (got["from_seed"], got["anchor"], got["patches"]) == (True, None, 3 - seeded)
    assert got["downloaded_bytes"] < got["dense_bytes"] / 10
    assert files_of(tmp_path / "out") == files_of(run[3])
    assert files_of(run[seeded]) == before


def test_a_seed_of_no_version_is_passed_over_with_a_word(pulse, run, publish, tmp_path):
    publish(run[:2])
    assert "seed" in pulse("pull", "s", "out", "--seed", run[5]).stderr
    assert files_of(tmp_path / "out") == files_of(run[1])


DAMAGE = {
    "flipped weight": lambda out: flip_bit(out / "model.safetensors"),
    "flipped header": lambda out: flip_bit(out / "model.safetensors", 20),
    "emptied weights": lambda out: (out / "model.safetensors").write_bytes(b""),
    "deleted weights": lambda out: (out / "model.safetensors").unlink(),
    "edited config": lambda out: (out / "config.json").write_text("{}"),
    "deleted config": lambda out: (out / "config.json").unlink(),
}


@pytest.mark.parametrize("newer", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_is_noticed_and_repaired(pulse, run, publish, tmp_path, damage, newer):
    publish(run[: 2 + newer])
    out = tmp_path / "out"
    pulse("pull", "s", out, "--version", 1)
    DAMAGE[damage](out)
    (out / "notes.txt").write_text("mine")
    pulse.fails("verify", out)

    assert pulse.json("pull", "s", out)["repaired"]
    assert pulse.json("verify", out)["version"] == 1 + newer
    assert (out / "notes.txt").read_text() == "mine"
    (out / "notes.txt").unlink()
    assert files_of(out) == files_of(run[1 + newer])


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_lost_mirror_is_rebuilt_from_the_stream(pulse, run, publish, tmp_path, loss):
    publish(run[:2], "--state", "state")
    if loss == "deleted":
        shutil.rmtree(tmp_path / "state")
    else:
        flip_bit(max((tmp_path / "state").rglob("*"), key=lambda path: path.stat().st_size))
    sent = pulse.json("publish", run[2], "s", "--state", "state")
    assert (sent["version"], sent["full"]) == (2, False)
    assert sent["share_changed"] == pytest.approx(0.01, 0.01)
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[2])


def test_a_patch_that_turns_dense_is_warned_of(pulse, run, publish, tmp_path):
    publish(run[:1])
    assert pulse("publish", run[1], "s").stderr == ""
    (unrelated,) = write_run(tmp_path / "other", 1, seed=5)
    assert "warning" in pulse("publish", unrelated, "s").stderr


def test_doctor_passes_a_folder_and_fails_a_file(pulse, tmp_path):
    result = pulse.json("doctor", "s")
    assert result["ok"]
    statuses = {check["check"]: check["status"] for check in result["checks"]}
    assert statuses["conditional_writes"] == statuses["write"] == "ok"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []

    (tmp_path / "file").touch()
    assert not pulse.json("doctor", "file/s", status=1)["ok"]
    assert "fix: " in pulse("doctor", "file/s", status=1).stdout
