"""What a validator checks, and whose word the trainer takes."""

from dataclasses import replace

import pytest

from pulse_rl._rl.roles import layout
from pulse_rl._rl.roles.records import sign
from pulse_rl._rl.roles.settings import ValidatorSettings
from pulse_rl._rl.roles.uploads import pack, sha256
from pulse_rl._rl.roles.validating.checker import Checker
from pulse_rl._rl.roles.validating.downloader import Download
from pulse_rl._rl.roles.verdicts import add_up
from pulse_rl._rl.rollouts import Rollout, ScoredGroup
from pulse_rl._rl.tasks import Score
from pulse_rl._rl.tolerances import Tolerances

from .cluster import wait_until


def spoiled(groups, group, count=None):
    """With false log-probabilities in the first `count` rollouts of one group."""
    false = [r._replace(logprobs=(-0.01,) * len(r.tokens)) for r in groups[group][:count]]
    return [*groups[:group], false + groups[group][len(false) :], *groups[group + 1 :]]


@pytest.fixture
def answer(cluster):
    """Window 0, and the worker's honest groups for it, not yet uploaded."""
    worker = cluster.start("trainer", "validator", "worker")
    window = cluster.newest_window()
    return window, worker.generate(window)


def verdict_on(cluster, window, groups, **settings):
    body = pack(window, groups, cluster.key("worker"))
    sampler = cluster.nodes["worker"].member.sampler
    download = Download(window, cluster.public("worker"), len(body), body)
    return Checker(ValidatorSettings(**settings), Tolerances(), sampler).check(download).verdict


def test_no_bad_group_reaches_the_trainer_however_long_its_worker_was_honest(cluster):
    cluster.settings["suspension.failures"] = 0
    trainer = cluster.start("worker", "validator", "trainer")
    for _ in range(4):
        assert cluster.nodes["worker"].work()
        cluster.run_windows(1, "trainer", "validator")
    for group in range(4):
        window = cluster.newest_window()
        groups = spoiled(cluster.nodes["worker"].generate(window), group, count=1)
        cluster.upload(window, "worker", pack(window, groups, cluster.key("worker")))
        assert cluster.run_windows(1, "trainer", "validator")[0]["reasons"] == {"logprobs": 16}
    assert (trainer.step, len(trainer.buffer)) == (4, 0)


def test_the_trainer_uses_the_validators_log_probabilities(cluster, answer):
    window, groups = answer
    low = [[r._replace(logprobs=tuple(x - 0.28 for x in r.logprobs)) for r in g] for g in groups]
    cluster.upload(window, "worker", pack(window, low, cluster.key("worker")))
    assert cluster.verdict_on(window, "worker").accepted == 16
    assert_buffer_holds(cluster.nodes["trainer"], groups)


def assert_buffer_holds(trainer, groups):
    for drawn, group in wait_until(lambda: trainer.buffer.draw(4)).items():
        for rollout, true in zip(group.rollouts, groups[drawn.id.group], strict=True):
            assert rollout.tokens == true.tokens
            assert rollout.logprobs == pytest.approx(true.logprobs, abs=1e-4)


def test_one_failure_in_many_costs_only_its_group(cluster, answer):
    window, groups = answer
    once = spoiled(groups, 2, count=1)
    verdict = verdict_on(cluster, window, once, forgive=0.1)
    assert (verdict.accepted, verdict.rejected, verdict.checked) == (12, 4, (0, 1, 2, 3))
    assert [one.group for one in verdict.groups] == [0, 1, 3]
    score = add_up({}, [verdict])[verdict.worker]
    assert (score.score, score.clean_streak) == (8, 0)
    twice = spoiled(once, 0, count=1)
    assert verdict_on(cluster, window, twice, forgive=0.1).accepted == 0


def test_a_token_that_was_once_unlikely_cannot_take_over_a_step(cluster, answer):
    _, groups = answer
    learner, prompt = cluster.nodes["trainer"].learner, (2, 3)
    rollouts = [Rollout(response.tokens, response.logprobs) for response in groups[0]]
    scores = (Score(0.0, False), *[Score(1.0, True)] * 3)
    honest = learner.step([ScoredGroup(prompt, tuple(rollouts), scores)])
    rollouts[0] = Rollout(rollouts[0].tokens, (-40.0,) * len(rollouts[0].tokens))
    forged = learner.step([ScoredGroup(prompt, tuple(rollouts), scores)])
    assert 0 < forged.grad_norm < 10 * honest.grad_norm


def test_the_validator_computes_the_rewards(cluster, answer):
    window, groups = answer
    follower = cluster.nodes["worker"].member
    sampler, assignments = follower.sampler(window), window.assignments(follower.name)
    problems = [follower.task.train[assignment.problem] for assignment in assignments]
    scored = sampler.score(problems, sampler.sample(problems, [a.seed for a in assignments]))
    rewards = [one.rewards for one in verdict_on(cluster, window, groups).groups]
    assert rewards == [tuple(score.reward for score in group.scores) for group in scored]
    assert any(map(any, rewards))


def test_a_copy_that_is_judged_first_does_not_cost_the_original(cluster):
    victim = cluster.start("trainer", "validator", "worker 2", "worker")
    window = cluster.newest_window()
    copy = pack(window, victim.generate(window), cluster.key("worker 2"))
    cluster.upload(window, "worker 2", copy)
    assert cluster.verdict_on(window, "worker 2").accepted == 0
    assert victim.work() and cluster.verdict_on(window, "worker").accepted == 16


def test_the_trainer_gets_what_was_judged_and_not_what_is_written_later(
    cluster, answer, monkeypatch
):
    window, groups = answer
    cluster.stop("trainer")
    judged, later = (pack(window, g, cluster.key("worker")) for g in (groups, spoiled(groups, 0)))
    check = Checker.check

    def overwrite_and_check(*arguments):
        cluster.upload(window, "worker", later)
        return check(*arguments)

    monkeypatch.setattr(Checker, "check", overwrite_and_check)
    cluster.upload(window, "worker", judged)
    verdict = cluster.verdict_on(window, "worker")
    assert (verdict.accepted, verdict.sha256) == (16, sha256(judged))

    assert_buffer_holds(cluster.start("trainer"), groups)


@pytest.mark.parametrize("stored", ["accepted", "logprobs"])
def test_what_is_not_as_its_verdict_signs_is_refused(cluster, answer, caplog, stored):
    window, _ = answer
    cluster.stop("trainer")
    assert cluster.nodes["worker"].work() and cluster.verdict_on(window, "worker").accepted
    bucket = cluster.bucket()
    (key,) = bucket.keys(layout.validator(cluster.public("validator")) + f"{stored}/")
    signed = bucket.get(key, 1 << 20)
    bucket.put(key, signed[:-4] + bytes(4))
    trainer = cluster.start("trainer")
    wait_until(lambda: "is not what its verdict signs" in caplog.text)
    assert len(trainer.buffer) == 0
    bucket.put(key, signed)
    wait_until(lambda: len(trainer.buffer) == 4)


def test_a_verdict_of_the_first_release_admits_nothing(cluster, answer, caplog):
    window, groups = answer
    old = replace(verdict_on(cluster, window, groups), checked=(1,), logprobs_sha256="")
    key = layout.verdict(cluster.public("validator"), old.upload_id)
    cluster.bucket().put(key, sign(old, cluster.key("validator")))
    wait_until(lambda: "which did not check every group" in caplog.text)
    assert len(cluster.nodes["trainer"].buffer) == 0


def test_an_untrusted_validator_is_ignored(cluster, caplog):
    cluster.key_file("validator rogue", registered=False)
    trainer = cluster.start("worker", "validator rogue", "trainer")
    window, bucket = cluster.newest_window(), cluster.bucket()
    assert cluster.nodes["worker"].work()
    verdict = cluster.verdict_on(window, "worker", "validator rogue")
    assert verdict.accepted == 16
    cluster.run_until(lambda: "is not in the trainer's keys.validators" in caplog.text)

    # Nor does it help to write under a trusted validator's prefix, or to move its verdicts.
    trusted = cluster.public("validator")
    body = bucket.get(layout.upload(verdict.upload_id), 1 << 20)
    bucket.put(layout.accepted(trusted, verdict.upload_id, verdict.sha256), body)
    for forgery, complaint in (
        (sign(verdict, cluster.key("validator rogue")), "signed by another key"),
        (sign(replace(verdict, run="0" * 32), cluster.key("validator")), "on another upload"),
    ):
        bucket.put(layout.verdict(trusted, verdict.upload_id), forgery)
        cluster.run_until(lambda complaint=complaint: complaint in caplog.text, "trainer")
    assert (trainer.step, len(trainer.buffer)) == (0, 0)

    bucket.remove(layout.verdict(trusted, verdict.upload_id))
    cluster.start("validator")
    cluster.run_until(lambda: trainer.step == 1, "trainer", "validator")


def test_a_window_that_the_trainer_did_not_sign_is_skipped(cluster, answer, caplog):
    window, _ = answer
    forged = replace(window, number=1, nonce="mine")
    cluster.bucket().put(layout.window(1), sign(forged, cluster.key("worker")))
    lines = cluster.run_windows(2)
    assert [(line["window"], line["accepted"]) for line in lines] == [(0, 16), (2, 16)]
    assert "signed by another key" in caplog.text
