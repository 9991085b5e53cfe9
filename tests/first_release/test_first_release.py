"""The program of the first release, on streams that today's has written: `make first-release`."""

import shutil
from pathlib import Path

import pytest

from harness import Program, files_of, find_program, write_run

ROOT = Path(__file__).parents[2]
STEPS = 5


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"), STEPS + 1, rows=32)


@pytest.fixture
def today(tmp_path, tmp_path_factory):
    return Program(find_program(), tmp_path, tmp_path_factory.mktemp("today"))


@pytest.fixture
def released(tmp_path, tmp_path_factory):
    return Program(ROOT / "build/first-release/bin/pulse", tmp_path, tmp_path_factory.mktemp("old"))


def lasting_files(stream):
    """Every publisher writes the lease before it reads the newest version."""
    return {path: hash for path, hash in files_of(stream).items() if not path.startswith("lease/")}


def check_refuses(released, stream, checkpoint):
    before = lasting_files(stream)
    for command in (
        ("pull", stream, "refused"),
        ("pull", stream, "refused", "--version", 0, "--seed", checkpoint),
        ("log", stream),
        ("pin", stream, 0, "name"),
        ("gc", stream, "--keep-versions", 1, "--keep-anchors", 1),
        ("publish", checkpoint, stream),
        ("publish", checkpoint, stream, "--full", "--takeover", "--gc", "--keep-versions", 1),
    ):
        assert "upgrade PULSE" in released.fails(*command, code="unsupported"), command
    assert "upgrade PULSE" in released.fails("verify", stream)
    assert lasting_files(stream) == before
    assert not (stream.parent / "refused").exists()


@pytest.mark.parametrize("afterwards", ["nothing", "detach", "full"])
def test_a_stream_with_a_base_is_refused_and_left_alone(today, released, run, tmp_path, afterwards):
    for checkpoint in run[1:4]:
        today("publish", checkpoint, "s", "--base", run[0], "--anchor-every", 2)
    if afterwards == "detach":
        today("detach", "s", "--seed", run[0])
    if afterwards == "full":
        today("publish", run[4], "s", "--full")
    check_refuses(released, tmp_path / "s", run[1])
    today("verify", "s", "--seed", run[0])


@pytest.mark.parametrize("name", ["on-checkpoint", "on-hub", "detached", "fork", "sharded"])
def test_the_golden_streams_are_refused(released, run, tmp_path, name):
    shutil.copytree(ROOT / "tests/golden/v2" / name, tmp_path / name)
    check_refuses(released, tmp_path / name, run[0])


def test_its_gc_keeps_what_a_fork_needs(today, released, run, tmp_path):
    for checkpoint in run[:STEPS]:
        released("publish", checkpoint, "parent", "--anchor-every", 2)
    today("publish", run[2], "fork", "--base", "parent@1")
    assert released.json("gc", "parent", "--keep-versions", 1, "--keep-anchors", 1)["patches"]
    today("pull", "fork", "out")
    assert files_of(tmp_path / "out") == files_of(run[2])


@pytest.fixture
def format_1(today, run):
    """Has lists of CRCs, counts of NaNs, a revert and a moved pin. Returns each version."""
    today("keygen", "key")
    signed = "--key", "key"
    for checkpoint in run[:STEPS]:
        today("publish", checkpoint, "s", "--anchor-every", 2, *signed)
    today("revert", "s", 1, *signed)
    today("pin", "s", 4, "prod", *signed)
    today("pin", "s", 3, "prod", "--move", *signed)
    return [*run[:STEPS], run[1]]


@pytest.mark.parametrize("stream", ["s", "replica"])
def test_a_stream_with_no_base_is_read_and_collected(today, released, format_1, tmp_path, stream):
    today("copy", "s", "replica")
    assert any((tmp_path / stream / "crcs").iterdir())
    trust = "--trust", "key.pub"
    for version, checkpoint in enumerate(format_1):
        released("pull", stream, "out", "--version", version, *trust)
        assert files_of(tmp_path / "out") == files_of(checkpoint)
    assert released.json("verify", stream, *trust)["restored"] == len(format_1)
    assert released.json("gc", stream, "--keep-versions", 1, "--keep-anchors", 1)["patches"]
    for program in (released, today):
        program("verify", stream, *trust)
        assert program.json("pull", stream, "out", "--pin", "prod", *trust)["version"] == 3
        assert files_of(tmp_path / "out") == files_of(format_1[3])


def test_the_two_publishers_build_on_each_other(today, released, format_1, run, tmp_path):
    for program, checkpoint in ((released, run[2]), (today, run[3]), (released, run[4])):
        assert not program.json("publish", checkpoint, "s", "--key", "key", "--takeover")["full"]
    for program in (released, today):
        assert program.json("verify", "s", "--trust", "key.pub")["restored"] == len(format_1) + 3
    counts = [entry["non_finite"] for entry in today.lines("log", "s", "-n", 3)]
    assert counts == [None, {"turned": 0, "held": 0, "initial": 0}, None]
