"""The adapters for slime and miles, on the stand-ins of fake_slime.py."""

import fcntl
import gc
import json
import sys
import threading
import time
from argparse import Namespace
from contextlib import ExitStack
from datetime import timedelta
from itertools import groupby

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch_processes import run_ranks

import pulse_rl
from harness import wait_until
from pulse_rl.integrations import EngineError, Follower
from pulse_rl.integrations._kit import host_folder

from . import fake_slime
from .bases import base_options, holds_no_copy
from .fake_slime import Engine, connect, end_hosts, start_actor
from .following import running
from .mock_engines import MockSglang
from .policy import CONFIG, random_weights, same_bits, save_checkpoint

RELOAD = ["pause_generation", "flush_cache", "update_weights_from_disk", "continue_generation"]


def arguments(folder):
    return Namespace(
        pulse={"stream": str(folder / "stream"), "folder": str(folder / "host")},
        hf_checkpoint=str(folder / "base"),
        colocate=False,
        offload_train=False,
        update_weight_mode="full",
        update_weight_transport="nccl",
        update_weight_transfer_mode="broadcast",
        pause_generation_mode="retract",
        rollout_external=False,
        rollout_external_engine_addrs=None,
        pipeline_model_parallel_size=1,
        lora_rank=0,
        tensor_rank=0,
        releases={"slime": "0.3.1", "miles": "0.1.0"},
    )


def nudge(weights):
    for tensor in weights.values():
        tensor.view(torch.int16).view(-1)[::100] ^= 1


def engine_of(framework):
    return Engine(f"pulse_rl.integrations.{framework}.pull")


@pytest.fixture(params=["slime", "miles"])
def framework(request):
    return request.param


@pytest.fixture
def args(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    save_checkpoint(tmp_path / "base", random_weights(seed=0))
    args = arguments(tmp_path)
    with ExitStack() as stack:
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        stack.callback(gc.collect)  # The frameworks never close an updater.
        stack.callback(end_hosts, tmp_path)
        fake_slime.installed(stack, args)
        yield args


@pytest.fixture
def weights():
    return random_weights(seed=1, kind="moe") | {"router.bias": torch.randn(4)}


def test_engines_get_what_would_have_been_broadcast(framework, args, weights, monkeypatch):
    pulls, pull = [], pulse_rl.Puller.pull
    monkeypatch.setattr(
        pulse_rl.Puller, "pull", lambda *a, **k: pulls.append((*a, k["version"])) or pull(*a, **k)
    )
    updater, engines = start_actor(framework, args, weights), [engine_of(framework) for _ in "ab"]
    connect(updater, engines)
    for version in range(3):
        nudge(weights)
        updater.update_weights()
        assert updater.weight_version == version
        for engine in engines:
            assert same_bits(engine.weights, weights)
            assert (engine.label, engine.paused) == (str(version), False)
    assert [call for call, _ in groupby(engines[0].calls)] == ["pull_weights", *RELOAD] * 3
    assert pulls == [(pulls[0][0], version) for version in range(3)]  # One puller, for four ranks.
    config = host_folder.checkpoint_in(args.pulse["folder"]) / "config.json"
    assert json.loads(config.read_text()) == CONFIG
    metrics, info = updater.pop_metrics(), pulse_rl.log(args.pulse["stream"])[-1]
    assert metrics["pulse/bytes"] == info.bytes < info.dense_bytes / 20
    assert metrics["pulse/share_changed"] == pytest.approx(0.01, rel=0.05)
    assert metrics["pulse/lag_seconds"] > metrics["pulse/pause_seconds"] > 0
    assert updater.pop_metrics() == {}


def test_the_schedulers_go_on_during_the_download(framework, args, weights, monkeypatch, caplog):
    has_answered, pull = threading.Event(), pulse_rl.Puller.pull
    updater, engine = start_actor(framework, args, weights), engine_of(framework)
    route = engine.pull_weights

    def slow_pull(*arguments, **options):
        assert has_answered.wait(60) and not engine.paused
        return pull(*arguments, **options)

    def counted_route(**body):
        if engine.calls.count("pull_weights") == 3:
            has_answered.set()
        route(**body)

    monkeypatch.setattr(pulse_rl.Puller, "pull", slow_pull)
    engine.pull_weights = counted_route
    connect(updater, [engine])
    updater.update_weights()
    assert same_bits(engine.weights, weights)
    assert "Traceback" not in caplog.text


def test_a_later_pipeline_stage_does_not_reload_the_last_version(args, weights, monkeypatch):
    updater = start_actor("slime", args, weights)
    connect(updater, [engine := fake_slime.PipelinedEngine("pulse_rl.integrations.slime.pull")])
    updater.update_weights()
    fake_slime.delay_the_other_host(monkeypatch)
    nudge(weights)
    updater.update_weights()
    assert same_bits(engine.second_stage, weights)
    fake_slime.delay_the_other_host(monkeypatch, OSError("the disk is full"))
    with pytest.raises(SystemExit, match="the disk is full"):
        updater.update_weights()
    assert engine.label == "1"


def test_another_rank_takes_over_from_one_that_has_died(args, weights, tmp_path):
    folder = tmp_path / "host"
    folder.mkdir()
    with pulse_rl.Publisher(args.pulse["stream"]) as publisher:
        info = publisher.publish(weights).wait()
    request = host_folder.request_for(args.pulse["stream"], info, folder, {})
    threads = set(threading.enumerate())
    with (folder / "pulse.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not host_folder.has_pulled(request) and set(threading.enumerate()) <= threads
    wait_until(lambda: host_folder.has_pulled(request))
    assert same_bits(load_file(host_folder.checkpoint_in(folder) / "model.safetensors"), weights)
    other = request | {"number": 1, "digest": "0" * 16}
    with pytest.raises(pulse_rl.CorruptError, match="but the trainer published"):
        wait_until(lambda: host_folder.has_pulled(other))


def test_an_engine_that_restarts_on_a_new_host_catches_up(framework, args, weights):
    updater = start_actor(framework, args, weights)
    connect(updater, [engine_of(framework)])
    updater.update_weights()
    end_hosts(args.pulse["folder"])
    connect(updater, [restarted := engine_of(framework)])
    nudge(weights)
    updater.update_weights()
    assert same_bits(restarted.weights, weights)


def test_an_engine_without_the_hook_fails_before_it_loads_an_old_folder(framework, args, weights):
    updater, engine = start_actor(framework, args, weights), engine_of(framework)
    connect(updater, [engine])
    updater.update_weights()
    engine.hook, engine.calls = None, []
    with pytest.raises(EngineError, match="pre-read-hook"):
        updater.update_weights()
    assert engine.calls == ["pull_weights"]


def test_a_reload_that_fails_leaves_the_engines_paused(framework, args, weights):
    updater, engine = start_actor(framework, args, weights), engine_of(framework)
    connect(updater, [engine])
    engine.update_weights_from_disk = lambda *_, **__: {"success": False, "message": "no memory"}
    with pytest.raises(EngineError, match="no memory"):
        updater.update_weights()
    assert engine.paused


def test_a_gather_that_fails_publishes_nothing(framework, args, weights):
    updater = start_actor(framework, args, weights)
    connect(updater, [engine_of(framework)])
    updater.update_weights()
    weights["router.bias"] = None
    with pytest.raises(MemoryError):
        updater.update_weights()
    assert len(pulse_rl.log(args.pulse["stream"])) == 1


def test_a_host_waits_out_an_outage_of_any_length(faulty_s3, weights, tmp_path, monkeypatch):
    stream, proxy = faulty_s3
    with pulse_rl.Publisher(stream) as publisher:
        info = publisher.publish(weights).wait()
    for name, value in {"PATIENCE": "0.001", "ATTEMPTS": "1", "BACKOFF": "0.001"}.items():
        monkeypatch.setenv(f"PULSE_STORE_{name}", value)
    monkeypatch.setattr(host_folder, "_OUTAGE_SECONDS", 0)
    request = host_folder.request_for(stream, info, folder := tmp_path / "host", {})
    proxy.inject("503", times=4)
    wait_until(lambda: host_folder.has_pulled(request))
    assert same_bits(load_file(host_folder.checkpoint_in(folder) / "model.safetensors"), weights)
    end_hosts(folder)


def test_a_folder_from_a_deleted_stream_is_replaced(args, weights):
    for _ in range(2):
        nudge(weights)
        updater, engine = start_actor("slime", args, weights), engine_of("slime")
        connect(updater, [engine])
        updater.update_weights()
        assert same_bits(engine.weights, weights)
        args.pulse["stream"] += "-again"


def test_hosts_accept_only_the_trusted_key(args, weights, tmp_path):
    pulse_rl.keygen(tmp_path / "other")
    args.pulse |= {"key": str(tmp_path / "other"), "trust": str(pulse_rl.keygen(tmp_path / "key"))}
    updater, engine = start_actor("slime", args, weights), engine_of("slime")
    connect(updater, [engine])
    with pytest.raises(EngineError, match="UntrustedError"):
        updater.update_weights()


def test_external_engines_are_left_to_their_followers(framework, args, weights, tmp_path):
    del args.pulse["folder"]
    with MockSglang() as server:
        server.started_on(weights)
        args.rollout_external = True
        args.rollout_external_engine_addrs = [server.url.removeprefix("http://")]
        updater, engine = start_actor(framework, args, weights), Engine(None)
        connect(updater, [engine])
        follower = Follower(args.pulse["stream"], server.url, folder=tmp_path / "f", poll=0.01)
        with running(follower):
            for _ in range(2):
                nudge(weights)
                updater.update_weights()
                assert server.holds(weights)
                assert server.rollout()[0] == str(updater.weight_version)
    assert engine.calls == []


def test_miles_sends_only_its_adapter(args):
    args.lora_rank, args.pause_generation_mode = 4, "in_place"
    adapter = {f"model.layers.0.q_proj.lora_{part}.weight": torch.randn(4, 128) for part in "AB"}
    updater, engines = start_actor("miles", args, adapter), [engine_of("miles")]
    for version in range(2):
        engines.append(engine_of("miles"))  # It has no adapter to unload.
        connect(updater, engines)
        nudge(adapter)
        updater.update_weights()
        for engine in engines:
            config, tensors = engine.adapters["miles_lora"]
            assert config == fake_slime.ADAPTER_CONFIG
            assert same_bits(tensors, adapter)
            assert (engine.label, engine.paused) == (str(version), False)
            assert "flush_cache" not in engine.calls


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"releases": {"slime": "0.4.0", "miles": "0.2.0"}}, r"works with \w+ 0\.\d\.\d, and this"),
        ({"colocate": True}, "--colocate"),
        ({"update_weight_mode": "delta", "update_weight_transfer_mode": "p2p"}, "leave out"),
        ({"pulse": None}, "pulse.stream"),
        ({"pulse": {"stream": "s"}}, "pulse.folder"),
        ({"pulse": {"stream": "s", "folder": "relative"}}, "absolute"),
        ({"pulse": {"stream": "s", "folder": "/f", "kye": "k"}}, "kye"),
        ({"pulse": {"stream": "s", "folder": "/f", "skip_in_outage": True}}, "every sync"),
    ],
)
def test_a_wrong_set_up_is_refused_at_the_start(framework, args, change, message):
    args.releases.update(change.get("releases", {}))
    vars(args).update(change)
    with pytest.raises(pulse_rl.PulseError, match=message):
        start_actor(framework, args, {})


def test_an_actor_that_no_longer_has_the_class_is_refused(framework, args):
    del sys.modules[f"{framework}.backends.megatron_utils.actor"].UpdateWeightFromDistributed
    with pytest.raises(pulse_rl.UnsupportedError, match="differs"):
        start_actor(framework, args, {})


def train_in_stages(rank, framework, folder, nudges):
    """Ranks 0 and 2 lead two pipeline stages, which both have the embedding."""
    args, weights = arguments(folder), random_weights(seed=1, kind="moe")
    args.pipeline_model_parallel_size, args.tensor_rank = 2, rank % 2
    mine = {n: t for n, t in weights.items() if ("layers.0" in n) == (rank < 2) or "embed" in n}
    with ExitStack() as stack:
        fake_slime.installed(stack, args)
        updater, engine = start_actor(framework, args, mine), engine_of(framework)
        connect(updater, [engine])
        for step in range(nudges + 1):
            if step:
                nudge(weights)
            updater.update_weights()
        return same_bits(engine.weights, weights), updater.weight_version, updater.pop_metrics()


def wait_behind_a_slow_rank_0(rank, folder):
    with ExitStack() as stack:
        fake_slime.installed(stack, arguments(folder))
        from pulse_rl.integrations._slime.sync import wait_for_rank_0

        dist.distributed_c10d._set_pg_timeout(timedelta(milliseconds=10))
        if rank == 0:
            time.sleep(1)
            (folder / "delivered").touch()
        wait_for_rank_0(dist.group.WORLD)
        return (folder / "delivered").exists()


@pytest.mark.slow
def test_ranks_wait_for_a_delivery_beyond_the_timeout_of_their_group(tmp_path):
    assert run_ranks(2, wait_behind_a_slow_rank_0, tmp_path) == [True, True]


def test_pipeline_stages_publish_together_and_resume(framework, tmp_path):
    save_checkpoint(tmp_path / "base", random_weights(seed=0))
    for nudges, version in (1, 1), (0, 2):
        ranks = run_ranks(3, train_in_stages, framework, tmp_path, nudges)
        holds, versions, metrics = zip(*ranks, strict=True)
        assert holds[0]
        assert versions == (version,) * 3
        info = pulse_rl.log(tmp_path / "stream")[-1]
        assert metrics[2]["pulse/bytes"] == info.bytes
        assert not info.full


def test_a_base_is_not_uploaded(framework, args, weights, tmp_path):
    args.pulse |= base_options(tmp_path, weights)
    updater, engine = start_actor(framework, args, weights), engine_of(framework)
    connect(updater, [engine])
    updater.update_weights()
    assert same_bits(engine.weights, weights) and holds_no_copy(args.pulse["stream"], weights)
