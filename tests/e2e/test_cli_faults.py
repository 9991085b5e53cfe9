"""Folder streams under killed processes, failed writes, rival trainers and damaged objects."""

import resource
import shutil
import signal
import subprocess
import time

import pytest

from harness import files_of, flip_bit, write_run


def data_of(stream, version):
    """That version's stored objects, smallest first."""
    found = [path for path in stream.glob(f"data/{version:012}-*/**/*") if path.is_file()]
    return sorted(found, key=lambda path: path.stat().st_size)


def moments_within(action, count=8):
    """Times spread over one run of `action`."""
    start = time.monotonic()
    action()
    return [(time.monotonic() - start) * (index + 0.5) / count for index in range(count)]


def signal_after(process, seconds, how):
    try:
        return process.popen.wait(seconds)
    except subprocess.TimeoutExpired:
        return process.stop(how)


def file_size_limit(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_publisher_leaves_whole_versions(pulse, large_run, tmp_path, how):
    def command(step):
        return ("publish", large_run[step % 4], "s", "--step", step, "--anchor-every", 2)

    pulse(*command(0))
    pulse(*command(1))
    moments = moments_within(lambda: pulse(*command(2)))
    statuses = [
        signal_after(pulse.start(*command(step)), moment, how)
        for step, moment in enumerate(moments, 3)
    ]
    assert any(statuses)

    assert not pulse.json(*command(20))["full"]
    digests = [pulse.json("verify", checkpoint)["digest"] for checkpoint in large_run]
    assert all(entry["digest"] == digests[entry["step"] % 4] for entry in pulse.lines("log", "s"))
    assert pulse.json("verify", "s")["ok"]
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(large_run[0])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_reader_leaves_one_version_or_the_other(pulse, large_run, publish, tmp_path, how):
    publish(large_run[:2])
    versions = [files_of(checkpoint) for checkpoint in large_run[:2]]
    pulse("pull", "s", "out", "--version", 0)
    held, statuses = 1, []
    for moment in moments_within(lambda: pulse("pull", "s", "out", "--version", 1)):
        reader = pulse.start("pull", "s", "out", "--version", 1 - held)
        statuses.append(signal_after(reader, moment, how))
        held = versions.index(files_of(tmp_path / "out"))
    assert any(statuses)

    assert not pulse.json("pull", "s", "out")["repaired"]
    assert files_of(tmp_path / "out") == versions[1]
    left = [path for path in tmp_path.glob(".out*/**/*") if path.is_file()]
    assert sum(path.stat().st_size for path in left) < 100_000


def test_an_interrupted_command_says_so(pulse, run, publish, tmp_path):
    publish(run[:1])
    reader = pulse.start("pull", "s", "out", "-q", "--exec", "touch started; sleep 300")
    reader.wait_for((tmp_path / "started").exists)
    assert reader.stop(signal.SIGINT) == 1
    assert reader.stderr == "pulse: error: interrupted\n"


def test_publishing_goes_on_after_a_failed_upload(pulse, run, publish, tmp_path):
    publish(run[:2])
    data = tmp_path / "s" / "data"
    data.rename(tmp_path / "aside")
    data.touch()
    pulse.fails("publish", run[2], "s")
    data.unlink()
    (tmp_path / "aside").rename(data)

    assert pulse.json("publish", run[3], "s")["version"] == 2
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[3])
    assert pulse.json("verify", "s")["restored"] == 3


def test_a_full_disk_loses_nothing(pulse, run, publish, tmp_path):
    publish(run[:1])
    pulse("pull", "s", "out")
    full_disk = {"preexec_fn": file_size_limit(2000)}
    pulse.fails("publish", run[1], "s", **full_disk)
    assert pulse.json("publish", run[2], "s")["version"] == 1
    pulse.fails("pull", "s", "out", code="io", **full_disk)
    assert files_of(tmp_path / "out") == files_of(run[0])
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[2])


def test_a_run_resumes_from_an_older_step(pulse, run, publish, tmp_path):
    publish(run[:4])
    pulse("pull", "s", "out")
    sent = pulse.json("publish", run[7], "s", "--step", 2)
    assert (sent["version"], sent["step"], sent["full"]) == (4, 2, False)
    assert pulse.json("pull", "s", "out")["patches"] == 1
    assert pulse.json("pull", "s", "by-step", "--step", 2)["version"] == 4
    assert files_of(tmp_path / "out") == files_of(tmp_path / "by-step") == files_of(run[7])


def test_a_trainer_that_meets_anothers_version_stops(pulse, run, publish, tmp_path):
    publish(run[:1], "--state", "first")
    publish(run[1:2], "--state", "second")
    assert "takeover" in pulse.fails("publish", run[2], "s", "--state", "first", code="fenced")
    pulse.fails("publish", run[2], "s", "--state", "first", code="fenced")
    assert len(pulse.lines("log", "s")) == 2

    assert publish(run[2:3], "--state", "first", "--takeover")[0]["version"] == 2
    pulse.fails("publish", run[3], "s", "--state", "second", code="fenced")
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[2])


@pytest.mark.parametrize("existing", [0, 1])
def test_racing_trainers_leave_one_history(pulse, run, publish, existing):
    publish(run[:existing])
    racers = [
        pulse.start("publish", run[index], "s", "--state", f"state-{index}", "--json")
        for index in range(1, 6)
    ]
    won = {}
    for racer in racers:
        if racer.wait() == 0:
            (sent,) = racer.lines()
            assert sent["version"] not in won
            won[sent["version"]] = sent["digest"]
        else:
            assert '"fenced"' in racer.stderr
    assert won == {
        entry["version"]: entry["digest"] for entry in pulse.lines("log", "s")[existing:]
    }
    assert won and pulse.json("verify", "s")["ok"]


def test_a_publisher_never_patches_a_recreated_stream_from_its_old_mirror(
    pulse, run, publish, tmp_path
):
    publish(run[:2], "--state", "old")
    shutil.rmtree(tmp_path / "s")
    others = write_run(tmp_path / "other", 2, seed=3)
    publish(others, "--state", "new")
    pulse.fails("publish", run[2], "s", "--state", "old")

    publish(run[2:3], "--state", "old", "--takeover")
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[2])


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "corrupt": flip_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_object_keeps_the_old_weights_until_there_is_another_route(
    pulse, run, publish, tmp_path, damage
):
    publish(run[:3])
    pulse("pull", "s", "out", "--version", 0)
    DAMAGE[damage](data_of(tmp_path / "s", 1)[-1])
    pulse.fails("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[0])
    check = pulse.json("verify", "s", status=1)
    assert not check["ok"] and "version 1" in check["problems"][0]

    publish(run[3:4], "--anchor")
    assert pulse.json("pull", "s", "out")["anchor"] == 3
    assert files_of(tmp_path / "out") == files_of(run[3])


def test_a_publisher_that_cannot_rebuild_the_head_goes_on_in_full(pulse, run, publish, tmp_path):
    publish(run[:2], "--state", "lost")
    flip_bit(data_of(tmp_path / "s", 1)[-1])
    assert publish(run[2:3], "--state", "new")[0]["full"]
    pulse("pull", "s", "out")
    assert files_of(tmp_path / "out") == files_of(run[2])
