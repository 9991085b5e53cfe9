"""Publishers and followers that are killed while they work against a bucket."""

import os
import random
import re
import signal
import subprocess
import time

import pytest

from harness import files_of


@pytest.fixture
def remote(any_remote):
    return any_remote


def seconds_of(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def killed_after(process, seconds):
    """False if it finished first, which it must have done without an error."""
    try:
        status = process.popen.wait(seconds)
    except subprocess.TimeoutExpired:
        status = process.stop(signal.SIGKILL)
    assert status in (0, -signal.SIGKILL), process.stderr
    return status != 0


@pytest.mark.parametrize("seed", range(2))
def test_both_sides_are_killed_at_seeded_moments(pulse, remote, run, tmp_path, seed):
    chance = random.Random(seed)
    stream, aws = remote.location, remote.direct
    published = [files_of(checkpoint) for checkpoint in run]

    def publishing(step):
        policy = ("--anchor-every", 3, "--gc", "--keep-versions", 4, "--keep-anchors", 2)
        return ("publish", run[step % 8], stream, "--step", step, *policy)

    pulse(*publishing(0), **aws)
    publish_time = seconds_of(lambda: pulse(*publishing(1), **aws))
    pull_time = seconds_of(lambda: pulse("pull", stream, "out", **aws))
    steady = pulse.start("pull", stream, "steady", "--follow", "--poll", 0.05, "--json", **aws)

    kills = 0
    for step in range(2, 24):
        publisher = pulse.start(*publishing(step), **aws)
        kills += killed_after(publisher, chance.uniform(0, 2 * publish_time))
        follower = pulse.start("pull", stream, "out", "--follow", **aws)
        assert killed_after(follower, chance.uniform(0, 2 * pull_time))
        assert files_of(tmp_path / "out") in published
    assert kills > 0

    last = pulse.json(*publishing(24), **aws)
    steady.wait_for_version(last["version"])
    pulse("pull", stream, "out", **aws)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "steady") == published[0]
    digests = [pulse.json("verify", checkpoint)["digest"] for checkpoint in run]
    for entry in pulse.lines("log", stream, **aws) + steady.lines():
        assert entry["digest"] == digests[entry["step"] % 8]
    assert pulse.json("verify", stream, **aws)["ok"]


@pytest.mark.parametrize("name", ["stall", "stalled_reply"])
def test_a_publisher_is_killed_before_and_after_each_write(pulse, remote, run, tmp_path, name):
    proxy, stream = remote.proxy, remote.location

    def publishing(step):
        return ("publish", run[step % 8], stream, "--step", step, "--anchor")

    pulse(*publishing(0), **remote.proxied)
    proxy.reset()
    pulse(*publishing(1), **remote.proxied)
    for write in range(proxy.count("PUT")):
        proxy.reset()
        fault = proxy.inject(name, "PUT", after=write)
        publisher = pulse.start(*publishing(2 + 2 * write), **remote.proxied)
        publisher.wait_for(lambda fault=fault: fault.fired, f"write {write}")
        publisher.stop(signal.SIGKILL)
        step = pulse.json("pull", stream, "out", **remote.direct)["step"]
        assert files_of(tmp_path / "out") == files_of(run[step % 8])
        proxy.reset()
        assert not pulse.json(*publishing(3 + 2 * write), **remote.proxied)["full"]
    assert pulse.json("verify", stream, **remote.direct)["ok"]


def test_racing_publishers_leave_one_history(pulse, remote, run):
    stream = remote.location
    pulse("publish", run[0], stream, "--state", "first", **remote.direct)
    racers = [
        pulse.start("publish", run[step], stream, "--state", step, "--json", **remote.direct)
        for step in range(1, 8)
    ]
    winners = [racer.lines()[0] for racer in racers if racer.wait() == 0]
    assert all('"fenced"' in racer.stderr for racer in racers if racer.wait() != 0)
    log = pulse.lines("log", stream, **remote.direct)
    claimed = sorted((winner["version"], winner["digest"]) for winner in winners)
    assert claimed == [(entry["version"], entry["digest"]) for entry in log[1:]] != []
    assert pulse.json("verify", stream, **remote.direct)["ok"]


def test_an_interrupted_anchor_download_resumes(pulse, remote, large_run, tmp_path):
    def kept():
        """The objects that wait on disk, which are named by their hashes."""
        found = (name for _, _, names in os.walk(tmp_path) for name in names)
        return [name for name in found if re.fullmatch("[0-9a-f]{64}", name)]

    pulse("publish", large_run[0], remote.location, **remote.direct)
    *others, last = (key for key in remote.objects("data/") if "/part-" in key)
    assert others, "the anchor must span several objects"

    fault = remote.body_sender.inject("stalled_body", "GET", last)
    puller = pulse.start("pull", remote.location, "out", **remote.proxied)
    puller.wait_for(lambda: fault.fired and len(kept()) == len(others), "the other objects")
    puller.stop(signal.SIGKILL)
    assert not (tmp_path / "out" / "model.safetensors").exists()

    remote.proxy.reset()
    pulse("pull", remote.location, "out", **remote.proxied)
    assert remote.proxy.count("GET", "/part-") == remote.proxy.count("GET", last) == 1
    assert files_of(tmp_path / "out") == files_of(large_run[0]) and not kept()
