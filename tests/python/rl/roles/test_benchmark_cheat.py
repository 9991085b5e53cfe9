"""The cheat of the benchmark roles.deployment, which is also its control."""

import importlib
from contextlib import ExitStack

import pytest


@pytest.mark.parametrize("checks", [True, False])
def test_only_the_checks_stop_it_from_rewarding_wrong_answers(
    cluster, monkeypatch, pytestconfig, checks
):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    deployment = importlib.import_module("benchmarks.roles.deployment")
    cheat = importlib.import_module("benchmarks.roles.cheat")
    key = cluster.key_file("worker")
    cluster.start("trainer", "validator", changes={} if checks else deployment.NO_CHECKS)
    with ExitStack() as stack:
        assert cheat.Cheat(cluster.config(), key, stack).work()
    verdict = cluster.verdict_on(cluster.newest_window(), "worker")
    assert (verdict.accepted, verdict.reason) == ((0, "draws") if checks else (16, ""))
    for group in verdict.groups:
        assert group.rewards == pytest.approx((0.3, 0.15) * 2) and not any(group.correct)
