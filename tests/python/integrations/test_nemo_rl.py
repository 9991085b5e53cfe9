"""The transport for NeMo-RL, on a mock of it, and with it what the adapter for verl shares."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

import pulse_rl

from . import fake_nemo_rl
from .bases import base_options, holds_no_copy
from .fake_frameworks import adapter_on
from .fake_nemo_rl import BUCKET_BYTES, PolicyWorker, VllmWorker
from .policy import random_weights, same_bits

GUIDE = Path(__file__).parents[3] / "docs/guides/frameworks/nemo-rl.md"


@pytest.fixture
def adapter():
    with adapter_on("nemo_rl", fake_nemo_rl.modules()) as module:
        yield module


@pytest.fixture
def start(adapter, stream):
    """Starts a run as the guide configures it, with two policy ranks."""
    text = re.search(r"```yaml\n(.*?)```", GUIDE.read_text(), re.S)[1]
    generation = yaml.safe_load(text)["policy"]["generation"]
    backend = generation["refit_transport"]
    guides = generation["refit_cfg"][backend] | {"stream": str(stream), "device": "cpu"}
    runs = []

    def started(weights, servers=None, **options):
        policy = [PolicyWorker(rank, weights) for rank in range(2)]
        servers = servers or [[VllmWorker(0), VllmWorker(1)]]
        runs.append(adapter.Synchronizer(policy, servers, guides | options, backend))
        runs[-1].init_communicator()
        return runs[-1]

    yield started
    for run in runs:
        end_trainer(run)
        for worker in workers_of(run):
            if worker.engine and worker.engine._receiving:
                worker.engine._receiving._receiver.close()


def end_trainer(run):
    if (engine := run.policy[0].engine) and engine._sending:
        engine._sending._sender.close()


def workers_of(run):
    return [worker for server in run.servers for worker in server]


def serves(run, weights):
    return all(
        same_bits(worker.weights, weights) and list(worker.weights) == list(weights)
        for worker in workers_of(run)
    )


def step(weights):
    weights["model.embed_tokens.weight"].view(torch.int16)[0, :50] += 1


@pytest.mark.parametrize("release_after_refit", [False, True])
def test_each_refit_gives_the_policys_tensors_in_order(start, stream, release_after_refit):
    weights = random_weights(1)
    scales = {"model.layers.0.self_attn.k_scale": torch.tensor(0.3)}
    run = start(weights, release_after_refit=release_after_refit)
    for version in range(3):
        step(weights)
        assert run.sync_weights(kv_scales=scales) is None  # Or GRPO would log it twice.
        logs = sys.modules["nemo_rl.utils.logger"].Logger()
        logs.log_metrics({"accuracy": 1}, 0, prefix="validation")
        logs.log_metrics({"loss": 1}, version + 1, prefix="train")
        metrics = {n.removeprefix("refit/"): v for n, (at, v) in logs.items() if at == version + 1}
        assert metrics["train/loss"] == 1
        assert serves(run, weights | scales)
        assert not run._stale
        assert metrics["pulse/version"] == version
    assert [worker.exports for worker in run.policy] == [3, 3]
    sizes = [sum(tensor.nbytes for _, tensor in batch) for batch in run.servers[0][0].batches]
    assert BUCKET_BYTES / 2 < max(sizes) <= BUCKET_BYTES
    (info,) = pulse_rl.log(stream, last=1)
    assert metrics["pulse/bytes"] == info.bytes
    assert metrics["pulse/share_changed"] == 50 / info.elements
    assert 0 < metrics["pulse/pause_seconds"] < metrics["pulse/held_seconds"]
    assert metrics["pulse/lag_seconds"] > 0


def test_the_pause_needs_no_store_even_for_a_new_server(start, stream, tmp_path):
    weights = random_weights(1)
    run = start(weights)
    run.sync_weights()
    run.shutdown()
    run.servers.append([VllmWorker(0)])
    run.servers[0][1] = VllmWorker(1)  # It has restarted.
    run.servers[0][0].on_pause = lambda: (stream / "versions").rename(tmp_path / "hidden")
    step(weights)
    run.sync_weights()
    (tmp_path / "hidden").rename(stream / "versions")
    assert serves(run, weights)


def test_a_resumed_run_serves_its_own_weights(start, stream):
    weights = random_weights(1)
    first = start(weights)
    for _ in range(3):
        first.sync_weights()
        step(weights)
    end_trainer(first)
    resumed = start(random_weights(1))
    resumed.sync_weights()
    assert serves(resumed, random_weights(1))
    assert [info.full for info in pulse_rl.log(stream)] == [True, False, False, False]


def test_a_new_run_is_not_given_the_mirror_of_one_that_was_deleted(start, stream):
    for seed in (1, 2):
        run = start(random_weights(seed))
        run.sync_weights()
        assert serves(run, random_weights(seed))
        end_trainer(run)
        shutil.rmtree(stream)


def test_a_failed_refit_pauses_nothing_and_the_next_is_right(start):
    weights = random_weights(1)
    run = start(weights)
    run.sync_weights()
    run.servers[0][0].on_pause = lambda: pytest.fail("it paused")
    with pytest.raises(pulse_rl.InvalidArgumentError, match="meta device"):
        run.sync_weights(kv_scales={"scale": torch.empty(1, device="meta")})
    assert run._stale
    run.servers[0][0].on_pause = lambda: None
    step(weights)
    run.sync_weights()
    assert serves(run, weights)


def test_a_driver_that_names_no_version_is_not_given_the_last(start):
    run = start(random_weights(1))
    run.sync_weights()
    with pytest.raises(pulse_rl.UnsupportedError, match="no version was named"):
        fake_nemo_rl.Synchronizer.sync_weights(run)


def test_each_end_takes_its_own_options(start, stream, tmp_path):
    key, mirror = tmp_path / "key", tmp_path / "mirror"
    options = {"key": str(key), "trust": str(pulse_rl.keygen(key)), "mirror": str(mirror)}
    run = start(random_weights(1), retention={"versions": 3}, threads=1, **options)
    run.sync_weights()
    assert serves(run, random_weights(1))
    assert pulse_rl.log(stream)[0].signer
    assert [folder.name for folder in mirror.iterdir()] == ["host-0"]


def test_f32_weights_are_sent_as_they_are_with_one_warning(start, caplog):
    weights = {"w": torch.randn(8, 8)}
    run = start(weights)
    run.sync_weights()
    run.sync_weights()
    assert serves(run, weights)
    assert caplog.text.count("the trainer sends F32") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": None}, "needs the option `stream`"),
        ({"mirorr": "a"}, "mirorr"),
        ({"skip_in_outage": True}, "skip_in_outage cannot be set"),
        ({"retention": {"days": 3}}, "retention"),
    ],
)
def test_bad_options_are_refused_at_start_up(start, options, message):
    with pytest.raises(pulse_rl.InvalidArgumentError, match=message):
        start({}, **options)


def test_another_release_is_refused_at_start_up(start, adapter):
    adapter.nemo_rl.__version__ = "0.8.0"
    with pytest.raises(pulse_rl.UnsupportedError, match=r"NeMo-RL 0\.6\.0, and this is .* 0\.8\.0"):
        start({})


def test_a_base_is_not_uploaded(start, stream, tmp_path):
    weights = random_weights(1)
    run = start(weights, **base_options(tmp_path, weights))
    run.sync_weights()
    assert serves(run, weights) and holds_no_copy(stream, weights)
