"""copy, and followers that read replicas. tests/cpp/stream/copy_test.cpp has the finer cases."""

import signal
import socket
from pathlib import Path

import pytest

import servers
from harness import files_of, flip_bit

GOLDEN = Path(__file__).parents[1] / "golden/v2"
QUICKLY = ("--follow", "--poll", 0.02, "--json")
NO_RETRIES = {"env": {"PULSE_STORE_ATTEMPTS": "1"}}


def copied_files(folder):
    own = ("lease/holder", "probe", "replica")
    return {name: digest for name, digest in files_of(folder).items() if name not in own}


def test_a_replica_is_the_same_stream(pulse, publish, run, tmp_path):
    pulse("keygen", "key")
    publish(run[:5], "--key", "key", "--anchor-every", 2)
    pulse("pin", "s", 1, "best", "--key", "key")
    pulse("gc", "s", "--keep-versions", 1, "--keep-anchors", 1)
    report = pulse.json("copy", "s", "r", "--trust", "key.pub")
    assert (report["version"], report["versions"], report["pins"]) == (4, 5, ["best"])
    assert copied_files(tmp_path / "r") == copied_files(tmp_path / "s")
    pulse("verify", "r", "--trust", "key.pub")
    assert pulse("copy", "s", "r").stdout.endswith("(step 4): nothing to copy\n")


@pytest.mark.parametrize("name", ["on-checkpoint", "on-hub", "detached", "fork", "sharded"])
def test_a_stream_on_a_base_is_copied_without_the_base(pulse, name, tmp_path):
    done = pulse("copy", GOLDEN / name, name, env={"HF_HUB_OFFLINE": "1"})
    assert copied_files(tmp_path / name) == copied_files(GOLDEN / name)
    assert ("copy it beside the replica" in done.stderr) == (name == "fork")
    assert pulse.json("status", name)["newest"]["base"]


def test_a_replica_follows_a_fork_to_its_parent_and_later_stands_alone(
    pulse, publish, run, tmp_path
):
    publish(run[:2])
    for checkpoint in run[2:5]:
        pulse("publish", checkpoint, "f", "--base", "s@1", "--anchor-every", 2)
    pulse("gc", "f", "--keep-versions", 1, "--keep-anchors", 1)
    pulse("copy", "f", "far/f")
    assert pulse.json("pull", "far/f", "a", "--fallback", "f")["version"] == 2
    pulse("detach", "f")
    assert pulse.json("copy", "f", "far/f")["anchors"] == 1
    pulse("pull", "far/f", "b")
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b") == files_of(run[4])

    # A copy of the base that was made anew takes the place of the old one.
    flip_bit(next(tmp_path.glob("f/data/base-*/part-*")))
    pulse("detach", "f")
    pulse("copy", "f", "far/f")
    assert copied_files(tmp_path / "far/f") == copied_files(tmp_path / "f")


def test_mistakes_are_refused_and_cost_nothing(pulse, publish, run, tmp_path):
    publish(run[:2])
    pulse("copy", "s", "r")
    before = files_of(tmp_path / "s")
    assert "check the order" in pulse.fails("copy", "r", "s", status=2)
    assert "of itself" in pulse.fails("copy", "s", "./s/", status=2)
    assert "inside its source" in pulse.fails("copy", "s", "s/inner", status=2)
    assert "holds other things" in pulse.fails("copy", "s", ".", status=2)
    assert "no stream" in pulse.fails("copy", "typo", "new", code="not_found")
    assert "only be read" in pulse.fails("copy", "s", "http://127.0.0.1:1/r", code="denied")
    assert "is a replica" in pulse.fails("publish", run[2], "r", code="fenced")
    assert "stream itself" in pulse.fails("pull", "r", "s", "--fallback", "s", status=2)
    assert files_of(tmp_path / "s") == before
    assert not (tmp_path / "new").exists()


def test_a_damaged_replica_is_named_and_repaired(pulse, publish, run, tmp_path):
    publish(run[:2])
    pulse("copy", "s", "r")
    flip_bit(next(tmp_path.glob("r/data/000000000001-*/part-*")))
    assert "is damaged" in pulse.fails("pull", "r", "out", code="corrupt")
    assert pulse.json("pull", "r", "out", "--fallback", "s")["version"] == 1
    assert pulse.json("copy", "s", "r", "--repair")["repaired"] == 1
    assert copied_files(tmp_path / "r") == copied_files(tmp_path / "s")


def test_a_copier_follows_versions_anchors_pins_and_gc(pulse, publish, run, tmp_path):
    copier = pulse.start("copy", "s", "r", *QUICKLY)
    copier.wait_for(lambda: "waiting" in copier.stderr)
    follower = pulse.start("pull", "r", "out", "--pin", "prod", *QUICKLY)
    publish(run[:4], "--anchor-every", 2)
    for version in (3, 1, 2):
        pulse("pin", "s", version, "prod", "--move")
        follower.wait_for_version(version)
        assert files_of(tmp_path / "out") == files_of(run[version])
    assert copier.stop(signal.SIGKILL) == -signal.SIGKILL

    publish(run[4:6], "--anchor-every", 2)
    copier = pulse.start("copy", "s", "r", *QUICKLY)
    copier.wait_for_version(5)
    pulse("gc", "s", "--keep-versions", 1, "--keep-anchors", 1)
    copier.wait_for(lambda: any(line["deleted_objects"] for line in copier.lines()))
    assert copier.stop() == 0
    assert copied_files(tmp_path / "r") == copied_files(tmp_path / "s")


def test_a_copier_stops_when_a_trainer_takes_its_replica_over(pulse, publish, run):
    publish(run[:1])
    copier = pulse.start("copy", "s", "r", *QUICKLY)
    copier.wait_for_version(0)
    pulse("publish", run[5], "r", "--takeover")
    publish(run[1:2])
    assert copier.wait() == 1
    assert "no longer a replica" in copier.stderr
    pulse("verify", "r")


def test_a_relay_copies_named_pins_from_a_web_server(pulse, publish, run, tmp_path):
    publish(run[:2])
    pulse("pin", "s", 0, "prod")
    with servers.StaticServer(tmp_path) as web:
        assert "only pins that you name" in pulse("copy", f"{web.url}/s", "r").stderr
        assert pulse.json("copy", f"{web.url}/s", "r", "--pin", "prod")["pins"] == ["prod"]
        pulse("pin", "s", 1, "prod", "--move")
        assert pulse.json("copy", f"{web.url}/s", "r")["pins"] == ["prod"]
    assert copied_files(tmp_path / "r") == copied_files(tmp_path / "s")


def test_a_copy_to_a_bucket_and_back_outlasts_faults(pulse, publish, run, remote, tmp_path):
    publish(run[:3], "--anchor-every", 2)
    pulse("pin", "s", 1, "best")
    lost = remote.proxy.inject("lost_reply", "PUT", "versions/", times=2)
    pulse("copy", "s", remote.location, **remote.proxied)
    pulse("copy", remote.location, "back", **remote.proxied)
    assert lost.fired == 2
    assert copied_files(tmp_path / "back") == copied_files(tmp_path / "s")


def test_a_follower_goes_on_when_its_relay_dies(pulse, publish, run, tmp_path):
    publish(run[:1])
    pulse("copy", "s", "r")
    with servers.StaticServer(tmp_path) as web:
        relay = f"{web.url}/r"
        follower = pulse.start("pull", relay, "out", "--fallback", "s", *QUICKLY, **NO_RETRIES)
        follower.wait_for_version(0)
        assert web.count("GET", "part-") == 1
        web.inject("503")
        publish(run[1:2])
        assert follower.wait_for_version(1)["patches"] == 1
    assert f"reading from {tmp_path / 's'} for now" in follower.stderr
    assert files_of(tmp_path / "out") == files_of(run[1])


@pytest.mark.slow
def test_a_silent_relay_is_left_and_a_recovered_one_is_used_again(pulse, publish, run, tmp_path):
    publish(run[:1])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        relay = f"http://127.0.0.1:{silent.getsockname()[1]}/r"
        assert pulse.json("pull", relay, "out", "--fallback", "s")["version"] == 0

    follower = pulse.start("pull", "r", "out", "--fallback", "s", *QUICKLY)
    follower.wait_for_version(0)
    copier = pulse.start("copy", "s", "r", *QUICKLY)
    follower.wait_for(lambda: f"{tmp_path / 'r'} again" in follower.stderr)
    copier.stop(signal.SIGKILL)
    publish(run[1:2])
    follower.wait_for_version(1)
    assert "nothing is being copied" in follower.stderr
