"""A key that keeps failing is suspended, and the operator restores it."""

import json

import pytest

from pulse_rl.__main__ import main
from pulse_rl._rl.roles.settings import SuspensionSettings
from pulse_rl._rl.roles.training.standings import Standings
from pulse_rl._rl.roles.uploads import pack
from pulse_rl._rl.roles.verdicts import Verdict
from pulse_rl._rl.tolerances import Tolerances


def listed(cluster, capsys, *flags):
    assert main(["workers", str(cluster.config().file), "--json", *flags]) == 0
    return {one["worker"]: one for one in map(json.loads, capsys.readouterr().out.splitlines())}


def test_a_key_is_suspended_through_a_restart_until_it_is_restored(cluster, capsys, caplog):
    cluster.settings["sampling.prompts"] = 16  # So that the first groups stay in the buffer.
    trainer = cluster.start("worker", "validator", "trainer")
    key = cluster.public("worker")
    assert cluster.nodes["worker"].work()
    cluster.run_windows(1, "trainer", "validator")
    for _ in range(3):
        assert len(trainer.buffer) == 4 and cluster.newest_window().workers == (key,)
        cluster.upload(cluster.newest_window(), "worker", b"junk")
        cluster.run_windows(1, "trainer", "validator")
    assert len(trainer.buffer) == 0

    cluster.stop("trainer")
    trainer = cluster.start("trainer")
    cluster.run_until(lambda: len(trainer._filler.outcomes) == 4)
    assert cluster.newest_window().workers == () and len(trainer.buffer) == 0
    assert not cluster.nodes["worker"].work()
    assert "the trainer has suspended this key: in window 3, 3 of its last 4" in caplog.text
    shown = listed(cluster, capsys)[key]
    assert (shown["status"], shown["uploads"]) == ("suspended", 4)
    assert [(f["window"], f["reason"]) for f in shown["failures"]] == [
        (window, "malformed") for window in (1, 2, 3)
    ]

    assert listed(cluster, capsys, "--restore", key[:8])[key]["status"] in ("restoring", "active")
    cluster.run_until(lambda: trainer.step == 1)
    assert listed(cluster, capsys)[key]["status"] == "active"
    assert min(group.window for group in trainer.buffer.uses()) > 3
    for start, problem in ((key, "is not suspended"), ("xyz", "0 workers have a key that starts")):
        assert main(["workers", str(cluster.config().file), "--restore", start]) == 2
        assert problem in capsys.readouterr().err


def test_errors_that_pass_each_upload_add_up_across_windows(cluster, capsys, monkeypatch):
    monkeypatch.setattr("pulse_rl._rl.pooling.BLOCK_TOKENS", 16)
    cheat = cluster.start("worker honest", "validator", "trainer", "worker cheat")
    key = cluster.public("worker cheat")

    def biased(response):
        return response._replace(logprobs=tuple(x - 0.2 for x in response.logprobs))

    others = ("trainer", "validator", "worker honest")
    cluster.run_until(lambda: key in cluster.newest_window().workers, *others)
    for _ in range(20):
        if key not in (window := cluster.newest_window()).workers:
            break
        groups = [list(map(biased, group)) for group in cheat.generate(window)]
        cluster.upload(window, "worker cheat", pack(window, groups, cheat.member.key))
        assert cluster.verdict_on(window, "worker cheat").accepted == 16
        cluster.run_until(lambda window=window: cluster.newest_window() != window, *others)
    shown = listed(cluster, capsys)
    assert shown[key]["uploads"] > 2 and "pooled logprobs errors" in shown[key]["why"]
    honest = shown[cluster.public("worker honest")]
    assert (honest["status"], set(honest["points"].values())) == ("active", {0})


@pytest.mark.parametrize(
    ("uploads", "suspended"),
    [("xx.x", True), ("x.x.x", True), ("x..x.x", False), ("x....x....x....x", False)],
)
def test_only_recent_failures_count_and_each_counts_once(tmp_path, uploads, suspended):
    settings = SuspensionSettings(failures=3, uploads=5)
    for window, upload in enumerate(uploads):
        for _restart in range(2):
            standings = Standings(tmp_path, settings, Tolerances(), 1)
            verdict = Verdict("run", window, "a", 0, "", 0, 0, 0)
            standings.count(verdict, failed=upload == "x", oldest_open=window - 2)
            standings.save()
    assert bool(standings.suspended()) == suspended
