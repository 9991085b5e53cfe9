"""The backend for verl, on a mock of it in one process. tests/frameworks/verl runs the real one."""

import asyncio
from types import SimpleNamespace

import pytest

import pulse_rl

from .bases import base_options, holds_no_copy
from .fake_frameworks import adapter_on
from .policy import random_weights, same_bits


class Trainer:
    """A worker group. Each call has a result for each rank."""

    world_size = 2

    def __init__(self, engines, weights):
        self.engines = engines
        self.weights = weights

    def update_weights(self, global_steps, mode):
        sends = (
            each.send_weights(iter(self.weights.items()), global_steps) for each in self.engines
        )
        return [run_at_once(send) for send in sends]

    def execute_checkpoint_engine(self, methods):
        return [getattr(each, name)() for each, name in zip(self.engines, methods, strict=True)]


def run_at_once(coroutine):
    with pytest.raises(StopIteration) as end:
        coroutine.send(None)
    return end.value.value


class Replica:
    def __init__(self, engine):
        self.engine = engine
        self.model_config = SimpleNamespace(lora_rank=0, lora={})
        call = SimpleNamespace(remote=lambda method, *values: getattr(engine, method)(*values))
        self.workers = [SimpleNamespace(execute_checkpoint_engine=call)]


class Manager:
    def __init__(self, backend, actor_wg, replicas, on_pause=lambda: None):
        self.backend = backend
        self.actor_wg = actor_wg
        self.replicas = replicas
        self.on_pause = on_pause

    async def update_weights(self, global_steps=None):
        self.on_pause()
        if self.backend != "pulse":
            return {"step": global_steps}
        self.actor_wg.execute_checkpoint_engine(["prepare"] * self.actor_wg.world_size)
        self.actor_wg.update_weights(global_steps=global_steps, mode=self.backend)
        for replica in self.replicas:
            weights = replica.engine.receive_weights(global_steps=global_steps)
            replica.loaded = {name: tensor async for name, tensor in weights}
        return {}


@pytest.fixture
def verl():
    backends = {}
    registry = SimpleNamespace(register=lambda name: lambda kind: backends.setdefault(name, kind))
    manager = type("CheckpointEngineManager", (Manager,), {})
    tracking = type("Tracking", (list,), {"log": lambda logs, data, step: logs.append(data)})
    modules = {
        "verl": {"__version__": "0.9.1"},
        "verl.checkpoint_engine": {
            "CheckpointEngine": object,
            "CheckpointEngineManager": manager,
            "CheckpointEngineRegistry": registry,
        },
        "verl.utils.device": {"get_device_name": lambda: "cpu"},
        "verl.utils.ray_utils": {"auto_await": lambda function: function},
        "verl.utils.tracking": {"Tracking": tracking},
    }
    with adapter_on("verl", modules) as adapter:
        yield SimpleNamespace(
            Engine=backends["pulse"], Manager=manager, package=adapter.verl, Tracking=tracking
        )


@pytest.fixture
def manager(verl, stream):
    options = {"bucket_size": 1 << 20, "stream": stream}
    senders = [verl.Engine(is_master=is_master, **options) for is_master in (True, False)]
    receiver = verl.Engine(**options)
    yield verl.Manager("pulse", Trainer(senders, random_weights(1)), [Replica(receiver)])
    senders[0]._sending._sender.close()
    receiver._receiving._receiver.close()


def test_each_sync_is_staged_before_the_pause_whatever_its_step(manager, stream, tmp_path):
    manager.on_pause = lambda: (stream / "versions").rename(tmp_path / "hidden")
    for version, step in enumerate((5, 5, None, 2)):
        manager.actor_wg.weights = weights = random_weights(version)
        metrics = asyncio.run(manager.update_weights(step))
        (tmp_path / "hidden").rename(stream / "versions")
        assert same_bits(manager.replicas[0].loaded, weights)
        assert list(manager.replicas[0].loaded) == list(weights)
        assert metrics["pulse/version"] == version
        assert 0 < metrics["pulse/pause_seconds"] < metrics["pulse/held_seconds"]
    assert [info.step for info in pulse_rl.log(stream)] == [5, 5, 6, 2]


def test_the_logger_gets_the_figures_from_a_trainer_that_drops_them(verl, manager):
    figures, logs = asyncio.run(manager.update_weights(0)), verl.Tracking()
    for step in range(2):
        logs.log(data={"loss": 1}, step=step)
    assert logs == [figures | {"loss": 1}, {"loss": 1}]


def test_other_backends_are_left_alone(verl):
    assert asyncio.run(verl.Manager("nccl", None, []).update_weights(global_steps=3)) == {"step": 3}


@pytest.mark.parametrize(("fsdp_rank", "lora"), [(8, {}), (0, {"rank": 8})])
def test_lora_must_be_merged(manager, fsdp_rank, lora):
    manager.replicas[0].model_config = SimpleNamespace(lora_rank=fsdp_rank, lora=dict(lora))
    with pytest.raises(pulse_rl.UnsupportedError, match=r"lora\.merge=True"):
        asyncio.run(manager.update_weights(0))
    manager.replicas[0].model_config.lora["merge"] = True
    assert asyncio.run(manager.update_weights(0))["pulse/version"] == 0


def test_another_release_is_refused_at_start_up(verl, stream):
    verl.package.__version__ = "0.10.0"
    with pytest.raises(pulse_rl.UnsupportedError, match=r"verl 0\.9\.1, and this is verl 0\.10\.0"):
        verl.Engine(bucket_size=1, stream=stream)


def test_a_base_is_not_uploaded(verl, stream, tmp_path):
    weights = random_weights(1)
    options = {"bucket_size": 1 << 20, "stream": stream} | base_options(tmp_path, weights)
    engine = verl.Engine(is_master=True, **options)
    run_at_once(engine.send_weights(iter(weights.items())))
    engine._sending._sender.close()
    assert holds_no_copy(stream, weights)
