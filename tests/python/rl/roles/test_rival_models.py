"""Workers whose weights pass every check, and who are suspended by their votes."""

import json
import random

import pytest

from pulse_rl.__main__ import main
from pulse_rl._errors import InvalidArgumentError
from pulse_rl._rl.rivals import OLDEST_VERSION, PREVIOUS_VERSION, ROUNDINGS
from pulse_rl._rl.roles.training.standings import read_standings
from pulse_rl._rl.roles.uploads import pack, sample_with_proofs
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.rounding import running_rounded
from pulse_rl._rl.tasks import Score
from pulse_rl._rl.tasks.arithmetic import Arithmetic


def test_stale_and_rounded_weights_are_suspended_and_bf16_is_not(cluster, capsys, monkeypatch):
    def score(_, attempts):
        return [Score(text.count("1") / 40, False) for _, text in attempts]

    monkeypatch.setattr(Sampler, "ends_response", lambda *_: False)
    monkeypatch.setattr(Arithmetic, "score", score)
    monkeypatch.setattr("pulse_rl._rl.roles.validating.rival_sample._chance", random.Random(0))
    cluster.settings |= {"sampling.max_new_tokens": 40, "sampling.rollouts": 8}
    cluster.settings |= {"validator.compare": 1, "grpo.lr": 2e-5}
    cheats = {name: cluster.start(name) for name in ("worker stale", "worker rounded")}
    cluster.start("worker honest", changes={"model.compute": "bf16"})
    cluster.start("validator", "trainer")
    others, earlier = ("trainer", "validator", "worker honest"), cluster.newest_window()

    def cheat(name, window):
        member = cheats[name].member
        member.feed.refresh()
        assignments = window.assignments(member.name)
        if name == "worker stale":
            return sample_with_proofs(member.sampler(earlier), assignments)
        sampler = member.sampler(window)
        with running_rounded(sampler.model, None):
            return sample_with_proofs(sampler, assignments)

    for _ in range(20):
        window = cluster.newest_window()
        active = [name for name in cheats if cluster.public(name) in window.workers]
        for name in active:
            cluster.upload(window, name, pack(window, cheat(name, window), cluster.key(name)))
            assert cluster.verdict_on(window, name).rejected == 0
        if not active:
            break
        cluster.run_until(lambda window=window: cluster.newest_window() != window, *others)
        earlier = window

    def rivals_of_the_honest():
        standings = read_standings(cluster.config().trainer_state)
        return set(standings[cluster.public("worker honest")].tally.by_rival())

    every = {*ROUNDINGS, PREVIOUS_VERSION, OLDEST_VERSION}
    cluster.run_until(lambda: rivals_of_the_honest() == every, *others)
    assert main(["workers", str(cluster.config().file), "--json"]) == 0
    shown = {one["worker"]: one for one in map(json.loads, capsys.readouterr().out.splitlines())}
    assert f"nearer to {PREVIOUS_VERSION}" in shown[cluster.public("worker stale")]["why"]
    assert "nearer to 8-bit rows" in shown[cluster.public("worker rounded")]["why"]
    honest = shown[cluster.public("worker honest")]
    assert (honest["status"], set(honest["rivals"]), honest["failures"]) == ("active", every, [])

    copy = cluster.nodes["validator"].member.current_copy()
    digests = {
        one.version: one.digest for one in cluster.nodes["validator"].member.feed.open.values()
    }
    with pytest.raises(KeyError), copy.back_at(version := copy.earlier_versions()[-1]):
        assert copy.live_digest() == digests[version]
        raise KeyError
    assert copy.version > version and copy.live_digest() == digests[copy.version]


def test_the_share_is_at_most_one(cluster):
    with pytest.raises(InvalidArgumentError, match=r"validator\.compare must be at most 1"):
        cluster.config({"validator.compare": 10})
