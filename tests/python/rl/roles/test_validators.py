"""Several validators: their shares, standing in for one, and their agreement."""

from collections import Counter
from dataclasses import replace

import pytest

from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.bucket import Bucket
from pulse_rl._rl.roles.layout import UploadId
from pulse_rl._rl.roles.training.agreement import Accepted, decide
from pulse_rl._rl.roles.validating.stand_in import StandIn
from pulse_rl._rl.roles.verdicts import GroupRewards, Verdict
from pulse_rl._rl.rollouts import Rollout
from pulse_rl._rl.tolerances import Tolerances

from .cluster import wait_until
from .test_windows import RULES, WINDOW

VALIDATORS = ("validator", "validator 2")


def judged_by(cluster, name):
    return {(event["window"], event["worker"]) for event in cluster.events[name]}


def test_two_validators_check_half_each_and_one_goes_on_alone(cluster):
    cluster.settings |= {"windows.groups": 2, "validator.patience": 3600}
    cluster.start(*VALIDATORS, "worker 1", "worker 2", "trainer")
    assert [line["accepted"] for line in cluster.run_windows(3)] == [16] * 3
    wait_until(lambda: all(len(judged_by(cluster, name)) >= 3 for name in VALIDATORS))
    first, second = (judged_by(cluster, name) for name in VALIDATORS)
    assert not first & second

    cluster.stop(*VALIDATORS)
    cluster.start("validator", changes={"validator.patience": 0})
    assert [line["accepted"] for line in cluster.run_windows(3)] == [16] * 3


@pytest.mark.parametrize("agreement", [1, 2])
def test_the_shares_are_even(agreement):
    window = replace(WINDOW, workers=tuple("abcdef"), validators=tuple("xyz"))
    shares = Counter(v for w in window.workers for v in window.validators_for(w)[:agreement])
    assert shares == dict.fromkeys("xyz", 2 * agreement)


def test_a_validator_that_is_away_is_waited_for_once_and_again_when_it_is_back(tmp_path):
    bucket = Bucket(str(tmp_path), poll=1)
    windows = [replace(WINDOW, number=n, validators=("x", "y")) for n in range(40)]
    stand_in = StandIn(bucket, "y", patience=0)
    first, second, third, *_ = (w for w in windows if not stand_in.is_own(w, "a"))
    assert [stand_in.decide(w, "a") for w in (first, first, second)] == ["wait", "check", "check"]
    bucket.put(layout.verdict("x", UploadId(second.number, "a")), b"")
    assert [stand_in.decide(w, "a") for w in (second, third)] == ["judged", "wait"]
    patient = StandIn(bucket, "y", patience=3600)
    assert [patient.decide(first, "a") for _ in range(3)] == ["wait"] * 3


def test_a_second_validators_rejection_withdraws_what_is_not_yet_used(cluster):
    cluster.key_file("validator 2")
    trainer = cluster.start("worker", "trainer")
    window = cluster.newest_window()
    order = window.validators_for(cluster.public("worker"))
    own, other = sorted(VALIDATORS, key=lambda name: order.index(cluster.public(name)))
    cluster.start(other, changes={"validator.patience": 0})
    assert cluster.nodes["worker"].work() and cluster.verdict_on(window, "worker", other).accepted
    wait_until(lambda: len(trainer.buffer) == 4)
    cluster.upload(window, "worker", b"junk")
    cluster.start(own)
    assert cluster.verdict_on(window, "worker", own).reason == "malformed"
    wait_until(lambda: len(trainer.buffer) == 0)


def test_with_an_agreement_of_two_one_verdict_admits_nothing(cluster):
    cluster.settings["validator.agreement"] = 2
    trainer = cluster.start(*VALIDATORS, "worker", "trainer")
    window = cluster.newest_window()
    assert cluster.nodes["worker"].work() and cluster.verdict_on(window, "worker").accepted
    wait_until(lambda: trainer._filler._undecided)
    assert not trainer.work() and len(trainer.buffer) == 0
    assert [line["accepted"] for line in cluster.run_windows(2)] == [16, 16]


def test_one_validator_of_two_cannot_have_a_worker_suspended(cluster):
    cluster.settings |= {"validator.agreement": 2, "suspension.failures": 1}
    cluster.key_file("validator 2")
    cluster.start("validator", "worker", "trainer")
    none_allowed = {"tolerances.logprobs_drift": 0, "tolerances.logprobs_burst": 0}
    cluster.start("validator 2", changes=none_allowed | {"model.compute": "bf16"})
    assert [line["reasons"] for line in cluster.run_windows(2)] == [{"logprobs": 16}] * 2
    assert cluster.newest_window().suspended == {}


def opinion(rewards=(0.0, 1.0), logprob=-1.0, sha256="same", groups=(0, 1)):
    """Its group 0 is always the same."""
    accepted = {
        group: Accepted(
            GroupRewards(group, rewards if group else (0.0, 1.0), (False, True)),
            (Rollout((7,), (logprob if group else -1.0,)),) * 2,
        )
        for group in groups
    }
    count, scored = 2 * len(groups), tuple(one.rewards for one in accepted.values())
    reason = "proof" if count < 4 else ""
    return Verdict("run", 5, "a", 5, sha256, 1, count, 4 - count, (), reason, "", scored), accepted


@pytest.mark.parametrize(
    ("second", "kept", "reason"),
    [
        ({}, [0, 1], ""),
        ({"rewards": (1.0, 0.0)}, [0], "disagreement"),
        ({"logprob": -3.0}, [0], "disagreement"),
        ({"sha256": "other"}, [], "disagreement"),
        ({"groups": (1,)}, [1], "proof"),
        ({"groups": ()}, [], "proof"),
    ],
)
def test_only_what_both_accept_alike_is_used(second, kept, reason):
    rules = replace(RULES, groups=2, rollouts=2, agreement=2)
    decision = decide(*zip(opinion(), opinion(**second), strict=True), rules, Tolerances())
    verdict = decision.verdict
    assert list(decision.groups) == [one.group for one in verdict.groups] == kept
    assert (verdict.accepted, verdict.rejected) == (2 * len(kept), 4 - 2 * len(kept))
    assert verdict.reason == reason and not decision.failed


def test_the_log_probabilities_are_the_validators_median():
    opinions = [opinion(logprob=value) for value in (-1.3, -1.0, -1.01)]
    rules = replace(RULES, groups=2, rollouts=2, agreement=3)
    decision = decide(*zip(*opinions, strict=True), rules, Tolerances())
    assert decision.groups[1].rollouts[0].logprobs == (-1.01,)
