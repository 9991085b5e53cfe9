"""The backend "pulse" of vLLM's registry for trainers, and SkyRL's use of it.

The quick tests stand in for vLLM's base classes. tests/frameworks/skyrl has the real SkyRL.
"""

import asyncio
import gc
import importlib
import json
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch_processes import run_ranks

import pulse_rl
from pulse_rl.integrations._servers import Client, EngineError
from pulse_rl.integrations.vllm import pulse_call
from pulse_rl.integrations.vllm._adapter_sync import AdapterSync

from .bases import base_options, holds_no_copy
from .fake_slime import add_modules, delay_the_other_host, end_hosts, on_another_host
from .mock_engines import MockVllm
from .policy import random_weights, same_bits, save_checkpoint
from .real_engines import engine_environment
from .test_slime import nudge


@contextmanager
def real_trainer(server, stream, weights, file):
    def call(method):
        save_file(weights, file)
        print(method, file=job.stdin, flush=True)
        line = next(line for line in job.stdout if line.startswith("metrics "))
        return json.loads(line.removeprefix("metrics "))

    save_file(weights, file)
    command = [server.python, Path(__file__).with_name("registry_job.py"), stream, server.url, file]
    environment = engine_environment() | server.environment
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as job:
        yield call
    assert job.returncode == 0


def test_the_real_registry_patches_a_real_server(real_vllm_with_plugin, stream, tmp_path):
    server, weights, file = real_vllm_with_plugin, random_weights(seed=1), tmp_path / "weights"

    def send(call, version, reloaded):
        server.post("/pause?mode=keep")
        metrics = call("send_weights")
        server.post("/resume")
        assert server.holds(weights)
        assert (server.rollout()[0], metrics["pulse/version"]) == (str(version), version)
        loads = [rank["last_load"] for rank in server.call_workers("pulse_status")]
        assert [load["reloaded"] for load in loads] == [reloaded] * 2
        return metrics

    with real_trainer(server, stream, weights, file) as call:
        send(call, 0, reloaded=True)
        before = {name: tensor.clone() for name, tensor in weights.items()}
        nudge(weights)
        call("prepare")
        assert [rank["staged"]["version"] for rank in server.call_workers("pulse_status")] == [1, 1]
        assert server.holds(before)
        assert server.rollout()[0] == "0"
        assert send(call, 1, reloaded=False)["pulse/share_changed"] == pytest.approx(0.01, rel=0.05)
        # As after a restart, the ranks now know of no stream, and have lost their weights.
        server.post("/shutdown_weight_transfer_engine")
        server.post("/weight_checker", action="reset")
        nudge(weights)
        call("prepare")
        assert server.holds(weights) and server.rollout()[0] == "2"
        send(call, 2, reloaded=False)
    weights.update(before)
    with real_trainer(server, stream, weights, file) as call:
        send(call, 3, reloaded=False)
    assert not pulse_rl.log(stream)[3].full


@dataclass
class TrainerInitInfo:
    rank: int = field(kw_only=True)

    @property
    def is_sender(self):
        return self.rank == 0


class TrainerEngine:
    def __init__(self, *, client, source, is_sender, rank):
        self.client, self.source, self.is_sender, self.rank = client, source, is_sender, rank


class Source:
    def __init__(self, weights, rank=0, owners=lambda name: None):
        self.metadata = [SimpleNamespace(name=name, owners=owners(name)) for name in weights]
        self._own = {n: t for n, t in weights.items() if rank in (owners(n) or [rank])}
        self.passes = 0

    def implements_iter_full(self):
        return True

    def iter_full(self):
        yield from self._own.items()
        self.passes += 1


class Server(MockVllm):
    """Has the routes that vLLM's client calls. A download takes it one look at its status."""

    failure = None
    replicas = 1

    def restart(self):
        super().restart()
        self.version = None

    def route_server_info(self, config_format):
        return {"vllm_config": {"parallel_config": {"data_parallel_size": self.replicas}}}

    def route_init_weight_transfer_engine(self, init_info):
        self.source = init_info

    def worker_pulse_call(self, call, request):
        if call == "pull":
            return pulse_call(None, call, request)
        assert self.paused or call != "plan"
        if call == "stage":
            with pulse_rl.Subscriber(**self.source) as subscriber:
                update = subscriber.stage(version=json.loads(request)["version"])
                self._staged = update.digest, dict(update.tensors(framework="torch"))
        status = {"version": self.version, "outage": None, "error": self.failure}
        return status | {"staging": call == "stage"}

    def route_start_weight_update(self):
        return {"message": "started"}

    def route_update_weights(self, update_info):
        digest, self.weights = self._staged
        assert update_info["digest"] == digest
        self.version = update_info["version"]
        return {"message": "updated"}

    def route_finish_weight_update(self, weight_version=None):
        self.label = weight_version or self.label
        return {"message": "finished"}


class SyncClient:
    def __init__(self, url):
        self.base_url = url

    def _post(self, route, **body):
        reply = Client(self.base_url, 60).post(route, body)
        if reply.status != 200:
            raise RuntimeError(reply.text)

    def init_weight_transfer_engine(self, init_info):
        self._post("/init_weight_transfer_engine", init_info=init_info)

    def start_weight_update(self):
        self._post("/start_weight_update")

    def update_weights(self, update_info):
        self._post("/update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version=None):
        self._post("/finish_weight_update", weight_version=weight_version)

    # The rest are only in SkyRL's client.
    def pause_generation(self):
        self._post("/pause?mode=keep&clear_cache=false")

    def reset_prefix_cache(self, reset_running_requests):
        self._post("/reset_prefix_cache?reset_running_requests=true&reset_external=false")

    def resume_generation(self):
        self._post("/resume")


def stand_in_for_frameworks(stack):
    """Returns the registry and the releases."""
    registry, releases = {}, {"vllm": "0.33.0", "skyrl": "0.5.0"}
    base = {"TrainerInitInfo": TrainerInitInfo, "TrainerWeightTransferEngine": TrainerEngine}
    factory = SimpleNamespace(register_engine=registry.__setitem__)
    train = "skyrl.backends.skyrl_train"
    contents = {
        "vllm.distributed.weight_transfer.base": base,
        "vllm.distributed.weight_transfer.factory": {"WeightTransferTrainerFactory": factory},
        "ray": {"get": lambda results: results},
        f"{train}.inference_servers.utils": {"_uses_lora_weight_sync": lambda cfg: cfg.lora},
        f"{train}.weight_sync.weight_senders": {"SkyrlTrainerCapabilities": type("Flags", (), {})},
        "skyrl.train.config.config": {"DeltaWeightSyncConfig": SimpleNamespace},
        "skyrl.train.utils.callbacks": {"TrainingCallback": object},
    }
    add_modules(stack, contents)
    version = importlib.metadata.version
    stack.enter_context(
        patch("importlib.metadata.version", lambda name: releases.get(name) or version(name))
    )
    stack.callback(gc.collect)
    return registry, releases


@pytest.fixture
def frameworks():
    with ExitStack() as stack:
        yield stand_in_for_frameworks(stack)


@pytest.fixture
def server():
    with Server() as server:
        yield server


def start(registry, stream, client, source, rank=0, **settings):
    trainer = importlib.import_module("pulse_rl.integrations.vllm.trainer")
    info = trainer.PulseInitInfo(stream, rank=rank, **settings)
    return registry[info.backend].trainer_init(info, client=client, source=source)


def test_prepare_leaves_only_the_write_to_send_weights(frameworks, server, stream):
    weights = random_weights(seed=1) | {"router.bias": torch.randn(4)}
    engine = start(frameworks[0], stream, SyncClient(server.url), Source(weights))
    engine.send_weights()
    nudge(weights)
    server.calls.clear()
    engine.prepare()
    assert server.calls == ["init_weight_transfer_engine", "pulse_stage", "pulse_status"]
    engine.send_weights()
    assert server.calls[3:] == ["start_weight_update", "update_weights", "finish_weight_update"]
    assert (server.holds(weights), server.label) == (True, "1")
    metrics = engine.metrics()
    assert metrics["pulse/bytes"] == pulse_rl.log(stream)[1].bytes
    assert metrics["pulse/lag_seconds"] >= metrics["pulse/held_seconds"] > 0
    engine.shutdown()


@pytest.mark.parametrize(
    ("state", "catches_up"), [({}, True), ({"paused": True}, False), ({"replicas": 2}, False)]
)
def test_a_restarted_server_downloads_in_a_pause_of_its_own(
    frameworks, server, stream, state, catches_up
):
    weights = random_weights(seed=1)
    engine = start(frameworks[0], stream, SyncClient(server.url), Source(weights))
    engine.send_weights()
    assert "pause" not in server.calls
    server.restart()
    vars(server).update(state)
    nudge(weights)
    engine.prepare()
    assert (server.holds(weights), server.label == "1") == (catches_up, catches_up)
    assert server.paused == ("paused" in state)
    engine.send_weights()
    engine.shutdown()
    assert server.holds(weights)


def test_a_download_that_fails_is_raised_before_the_pause(frameworks, server, stream):
    engine = start(frameworks[0], stream, SyncClient(server.url), Source(random_weights(seed=1)))
    server.failure = {"code": "untrusted", "message": "no signature"}
    with pytest.raises(pulse_rl.UntrustedError, match="no signature"):
        engine.prepare()
    engine.shutdown()


def test_a_tensor_that_the_source_has_not_listed_is_sent_too(frameworks, server, stream):
    source = Source(weights := random_weights(seed=1))
    source.metadata.pop()
    engine = start(frameworks[0], stream, SyncClient(server.url), source)
    engine.send_weights()
    engine.shutdown()
    assert same_bits(server.weights, weights)


def test_the_servers_key_is_not_printed_with_the_settings(frameworks):
    trainer = importlib.import_module("pulse_rl.integrations.vllm.trainer")
    assert "secret" not in repr(trainer.PulseInitInfo("stream", api_key="secret", rank=0))


def test_other_ranks_only_take_part_in_the_gathers(frameworks, stream):
    source = Source(random_weights(seed=1), rank=1)
    engine = start(frameworks[0], stream, None, source, rank=1)
    engine.send_weights()
    assert (source.passes, engine.metrics(), stream.exists()) == (1, {}, False)


def test_what_it_cannot_send_is_refused_at_the_start(frameworks, stream):
    registry, releases = frameworks
    weights = random_weights(seed=1)
    with pytest.raises(pulse_rl.InvalidArgumentError, match="rank 0 does not own"):
        start(registry, stream, None, Source(weights, owners=lambda name: (1,)))
    with pytest.raises(pulse_rl.UnsupportedError, match="iter_full"):
        start(registry, stream, None, None)
    releases["vllm"] = "0.30.0"
    with pytest.raises(pulse_rl.UnsupportedError, match=r"0\.33, .*this is vllm 0\.30\.0"):
        start(registry, stream, None, Source(weights))


def send_together(rank, stream, url):
    def owners(name):
        return (0,) if "layers.0" in name else (1,) if "layers.1" in name else None

    with ExitStack() as stack:
        registry, _ = stand_in_for_frameworks(stack)
        source, group = Source(random_weights(seed=1), rank, owners), {"group": dist.group.WORLD}
        engine = start(registry, stream, SyncClient(url), source, rank, publisher=group)
        engine.send_weights()
        engine.shutdown()


def test_pipeline_stages_publish_together(server, stream):
    run_ranks(2, send_together, stream, server.url)
    assert same_bits(server.weights, random_weights(seed=1))


class Experiment:
    """SkyRL's experiment, trainer and only policy worker in one."""

    def __init__(self, registry, server, weights, base):
        engines = SimpleNamespace(
            weight_sync_backend="nccl",
            engine_init_kwargs={},
            fp8_weight_sync_mode=None,
            offload_kv_for_weight_sync=False,
            speculative_config=None,
        )
        self.lora = SimpleNamespace(sync_mode="disk", lora_sync_path=None)
        policy = SimpleNamespace(model=SimpleNamespace(lora=self.lora))
        self.cfg = SimpleNamespace(
            generator=SimpleNamespace(inference_engine=engines),
            trainer=SimpleNamespace(placement=SimpleNamespace(colocate_all=False), policy=policy),
            policy=policy,  # As a worker has it.
            lora=False,
        )
        self._registry, self._url, self._weights, self._base = registry, server.url, weights, base
        self.inference_engine_client = SimpleNamespace(server_urls=[server.url])
        call = SimpleNamespace(remote=lambda function, *args: function(self, *args))
        actor = SimpleNamespace(handle=SimpleNamespace(__ray_call__=call))
        self.policy_model, self.callbacks = SimpleNamespace(actor_infos=[actor]), []

    def get_trainer(self):
        return self

    def add_callback(self, callback):
        self.callbacks.append(callback)

    def init_weight_sync_state(self):
        engines = self.cfg.generator.inference_engine
        stream = engines.delta_weight_sync.sync_dir
        self._weight_sync_engine = self._registry[engines.weight_sync_backend].trainer_init(
            SimpleNamespace(sync_dir=stream, base_model_path=self._base, rank=0),
            client=SyncClient(self._url),
            source=Source(self._weights),
        )


def test_skyrl_pauses_only_for_the_write(frameworks, server, stream, tmp_path):
    weights = random_weights(seed=1)
    with_head = weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
    base = save_checkpoint(tmp_path / "base", weights)
    experiment = Experiment(frameworks[0], server, with_head, base)
    importlib.import_module("pulse_rl.integrations.skyrl").use_pulse(experiment, str(stream))
    experiment.get_trainer().init_weight_sync_state()
    engine, write = experiment._weight_sync_engine, ["start_weight_update", "update_weights"]
    for clears in (True, False):
        server.calls.clear()
        engine.skyrl_set_reset_prefix_cache(clears)
        engine.send_weights()
        ending = ["finish_weight_update", *["reset_prefix_cache"] * clears, "resume"]
        assert server.calls[1:] == ["pulse_stage", "pulse_status", "pause", *write, *ending]
    assert server.holds(weights)
    event = SimpleNamespace(logs={})
    experiment.callbacks[0].on_log(experiment, event, None)
    assert event.logs["pulse/version"] == 1
    server.faults["update_weights"] = lambda: (500, "half written")
    with pytest.raises(RuntimeError, match="half written"):
        engine.send_weights()
    assert server.paused
    engine.shutdown()


def test_skyrls_adapter_reaches_the_servers_hosts_as_it_was_saved(
    frameworks, server, stream, tmp_path
):
    async def load_lora_adapter(name, path):
        server.read_adapter(name, path)

    saved, hosts = tmp_path / "saved", tmp_path / "hosts"
    experiment = Experiment(frameworks[0], server, {}, save_checkpoint(tmp_path / "base", {}))
    experiment.cfg.lora, experiment.lora.lora_sync_path = True, str(saved)
    client = SimpleNamespace(load_lora_adapter=load_lora_adapter)
    experiment._weight_sync_inference_client = client
    use_pulse = importlib.import_module("pulse_rl.integrations.skyrl").use_pulse
    use_pulse(experiment, str(stream), workers={"mirror": str(hosts)})
    experiment.get_trainer().init_weight_sync_state()
    saved.mkdir()
    (saved / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    adapter = {f"model.layers.0.q_proj.lora_{part}.weight": torch.randn(4, 128) for part in "AB"}
    for _ in range(2):
        nudge(adapter)
        save_file(adapter, saved / "adapter_model.safetensors")
        asyncio.run(client.load_lora_adapter("policy", str(saved)))
        folder, loaded = server.adapters["policy"]
        assert same_bits(loaded, adapter) and hosts in Path(folder).parents
    assert json.loads(Path(folder, "adapter_config.json").read_text())["r"] == 4
    assert set(server.calls) == {"pulse_pull"}
    experiment.callbacks[0].on_log(experiment, event := SimpleNamespace(logs={}), None)
    assert event.logs["pulse/bytes"] == pulse_rl.log(stream)[1].bytes
    with pytest.raises(pulse_rl.UnsupportedError, match="one adapter"):
        asyncio.run(client.load_lora_adapter("other", str(saved / "other")))
    experiment._weight_sync_engine.shutdown()
    end_hosts(hosts)


def test_an_adapter_is_not_loaded_before_every_replica_has_it(
    server, stream, tmp_path, monkeypatch
):
    def on_two_hosts(call, request):
        """vLLM passes on the first replica's answer, or an exception of either."""
        pulse_call(None, call, json.dumps(on_another_host(json.loads(request))))
        return pulse_call(None, call, request)

    server.worker_pulse_call = on_two_hosts
    (saved := tmp_path / "saved").mkdir()
    (saved / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4}')
    adapter = {f"model.layers.0.q_proj.lora_{part}.weight": torch.randn(4, 128) for part in "AB"}
    sync = AdapterSync(str(stream), str(saved), [server.url], {}, {})
    delay_the_other_host(monkeypatch)
    for _ in range(2):
        nudge(adapter)
        save_file(adapter, saved / "adapter_model.safetensors")
        near = Path(sync.deliver(str(saved)))
    far = Path(on_another_host({"folder": near.parent})["folder"], near.name)
    assert same_bits(load_file(far / "adapter_model.safetensors"), adapter)
    delay_the_other_host(monkeypatch, OSError("the disk is full"))
    with pytest.raises(EngineError, match="the disk is full"):
        sync.deliver(str(saved))
    sync.close()
    end_hosts(tmp_path)


def test_skyrl_settings_that_it_cannot_serve_are_named(frameworks, server, stream):
    use_pulse = importlib.import_module("pulse_rl.integrations.skyrl").use_pulse
    experiment = Experiment(frameworks[0], server, {}, None)
    experiment.lora.sync_mode, experiment.cfg.trainer.placement.colocate_all = "memory", True
    with pytest.raises(pulse_rl.UnsupportedError, match=r"colocate_all; lora\.sync_mode=memory"):
        use_pulse(experiment, str(stream))
    frameworks[1]["skyrl"] = "0.4.0"
    with pytest.raises(pulse_rl.UnsupportedError, match=r"skyrl 0\.5, and this is skyrl 0\.4\.0"):
        use_pulse(experiment, str(stream))


def test_a_base_is_not_uploaded(frameworks, server, stream, tmp_path):
    """SkyRL's options pass through those of the registry's backend."""
    options = base_options(tmp_path, weights := random_weights(seed=1))
    experiment = Experiment(frameworks[0], server, weights, options["base"])
    use_pulse = importlib.import_module("pulse_rl.integrations.skyrl").use_pulse
    use_pulse(experiment, str(stream), base=options["base"], workers={"seed": options["seed"]})
    experiment.get_trainer().init_weight_sync_state()
    experiment._weight_sync_engine.send_weights()
    experiment._weight_sync_engine.shutdown()
    assert server.holds(weights) and holds_no_copy(stream, weights)
