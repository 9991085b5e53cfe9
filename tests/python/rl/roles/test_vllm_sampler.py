"""What a worker does with a server's tokens. The worker's own loop stands in for the server."""

import socket

import numpy as np
import pytest
from integrations.mock_engines import MockVllm

from pulse_rl import DeniedError, InvalidArgumentError
from pulse_rl._draws import rollout_seed
from pulse_rl._rl.roles.uploads import pack, sample_with_proofs
from pulse_rl._rl.roles.vllm_sampler import VllmSampler
from pulse_rl._rl.roles.worker import Worker
from pulse_rl._rl.tolerances import Tolerances


@pytest.fixture
def answered(cluster, monkeypatch):
    """Gives the verdict on an upload whose nth response the server gave as `change(n, tokens)`."""
    cluster.settings |= {"sampling.max_new_tokens": 12, "trainer.eval_every": 0}
    worker = cluster.start("worker")
    cluster.start("trainer", "validator")
    window = cluster.newest_window()
    worker.member.feed.refresh()
    sampler, assignments = worker.member.sampler(window), window.assignments(worker.member.name)
    honest = {
        rollout_seed(assignment.seed, index): response.tokens
        for assignment, group in zip(
            assignments, sample_with_proofs(sampler, assignments), strict=True
        )
        for index, response in enumerate(group)
    }

    def answer(change, **options):
        def complete(_self, _sampler, _prompt, seed, _version):
            return change(list(honest).index(seed), list(honest[seed]))

        monkeypatch.setattr(VllmSampler, "_complete", complete)
        server = VllmSampler("http://127.0.0.1:1", Tolerances(), **options)
        groups = server.sample(sampler, assignments)
        assert [response.tokens for group in groups for response in group] == list(honest.values())
        cluster.upload(window, "worker", pack(window, groups, worker.member.key))
        return cluster.verdict_on(window, "worker")

    return answer


def test_responses_are_cut_at_their_end_and_proved(answered, caplog):
    assert answered(lambda _, tokens: [*tokens, *[5] * 12][:12]).accepted == 16
    assert "not the assigned draws" not in caplog.text


def test_a_group_that_would_be_rejected_is_sampled_again(answered, caplog):
    wrong = {1: [5] * 12, 2: [], 9: [10**6] * 12}
    assert answered(wrong.get).accepted == 16
    assert "3 of 16 responses from http://127.0.0.1:1 are not the assigned draws" in caplog.text


def test_a_server_that_ignores_the_draws_stops_the_worker(answered):
    with pytest.raises(InvalidArgumentError, match=r"16 of 16 .* --logits-processors"):
        answered(lambda *_: [5] * 12)


def lose_draws_by(monkeypatch, nats_of_each_response):
    nats = iter(nats_of_each_response)
    monkeypatch.setattr(
        "pulse_rl._rl.roles.vllm_sampler.misses",
        lambda _races, tokens, _seed: np.full(len(tokens), next(nats, 0.0)),
    )


def test_a_server_whose_pooled_drift_would_cost_the_key_stops_the_worker(answered, monkeypatch):
    lose_draws_by(monkeypatch, [0.04] * 16)  # Each rollout would pass by itself.
    with pytest.raises(InvalidArgumentError, match=r"16 of 16 .* no quantisation"):
        answered(lambda _, tokens: tokens)


def test_only_the_response_that_makes_its_group_high_fails(answered, monkeypatch, caplog):
    lose_draws_by(monkeypatch, [0.25, 0.01, 0.01, 0.01])
    monkeypatch.setattr("pulse_rl._rl.roles.vllm_sampler.find_rejections", lambda *_: ())
    assert answered(lambda _, tokens: tokens).accepted == 16
    assert "1 of 16 responses" in caplog.text


def test_drift_is_kept_if_nothing_pools_it(answered, monkeypatch, caplog):
    lose_draws_by(monkeypatch, [0.04] * 16)
    assert answered(lambda _, tokens: tokens, pooled=False).accepted == 16
    assert "not the assigned draws" not in caplog.text


def test_a_worker_waits_for_its_server(cluster, caplog, monkeypatch):
    monkeypatch.setattr("pulse_rl._rl.roles.worker._SERVER_WAIT_SECONDS", 0)
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{never_listens.getsockname()[1]}"
        worker = cluster.start("worker", vllm=url)
        cluster.start("trainer")
        assert not worker.work() and not worker.work()
    assert url in caplog.text and cluster.bucket().keys("workers/") == []


def test_a_wrong_api_key_stops_the_worker(cluster, monkeypatch):
    monkeypatch.setenv("PULSE_SERVER_API_KEY", "wrong")
    with MockVllm() as server:
        server.keys["api_key"] = "right"
        worker = cluster.start("worker", vllm=server.url)
        cluster.start("trainer")
        with pytest.raises(DeniedError, match="check the API key"):
            worker.work()


def test_a_refusal_by_a_server_that_has_worked_is_waited_out(cluster, caplog, monkeypatch):
    def refuse(*_):
        raise DeniedError("a proxy answered 403")

    monkeypatch.setattr(Worker, "_update_server", lambda *_: None)
    monkeypatch.setattr(VllmSampler, "sample", lambda _, *job: sample_with_proofs(*job[:2]))
    with MockVllm() as server:
        worker = cluster.start("worker", vllm=server.url)
        cluster.start("trainer", "validator")
        assert worker.work()
        monkeypatch.setattr(Worker, "_update_server", refuse)
        cluster.run_until(lambda: "a proxy answered 403" in caplog.text)
