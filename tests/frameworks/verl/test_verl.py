"""The backend, under verl's real manager and workers. Nothing here imports the adapter, which
verl must find by its entry point.
"""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config
from verl.utils.tracking import Tracking

import pulse_rl

from .cluster import OPTIONS, Replica, Trainer, config_of_the_guide, manager_of


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def stream(tmp_path):
    return tmp_path / "stream"


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(kind, config, ranks):
            group = kind(config, ranks)
            stack.callback(group.kill)
            return group

        yield started


def bits(weights):
    """In order, and with the dtypes and shapes."""
    return [
        (name, tensor.dtype, tensor.shape, tensor.view(torch.uint8).numpy().tobytes())
        for name, tensor in weights.items()
    ]


def as_served(weights):
    return {name: tensor.bfloat16() for name, tensor in weights.items()}


def check_loaded(replicas, weights, step):
    for replica in replicas:
        for loaded, its_step in replica.loaded():
            assert (bits(loaded) == bits(weights), its_step) == (True, step)


def test_the_guides_config_through_steps_a_new_replica_and_a_resume(model, stream, tmp_path, start):
    mirror = tmp_path / "mirror"
    config = config_of_the_guide(model, stream, f"+{OPTIONS}.mirror={mirror}")
    validate_config(config, need_reference_policy(config), need_critic(config))
    first, trainer = start(Replica, config, 2), start(Trainer, config, 2)
    manager = manager_of(config, trainer, [first])
    manager.update_weights(0)
    initial = as_served(trainer.exported())
    check_loaded([first], initial, 0)
    assert first.calls == ["abort", "release", "restore", "resume"]

    for step in (1, 1, None):
        before = as_served(trainer.exported())
        trainer.actor.step(1e-6)
        metrics = manager.update_weights(step)
        now = as_served(trainer.exported())
        check_loaded([first], now, step)
        changed = sum(int((now[name] != before[name]).sum()) for name in now)
        (info,) = pulse_rl.log(stream, last=1)
        assert metrics["pulse/share_changed"] == changed / info.elements > 0
        assert metrics["pulse/bytes"] == info.bytes < info.dense_bytes / 20
        assert 0 < metrics["pulse/pause_seconds"] < metrics["pulse/held_seconds"]

    # With the manifests gone from the start of the pause, neither end can be using the store then.
    late = start(Replica, config, 1)
    manager.add_replicas([late])
    first.on_pause = lambda: (stream / "versions").rename(tmp_path / "hidden")
    trainer.actor.step(1e-6)

    async def as_an_async_trainer():
        return await manager.update_weights(global_steps=2)

    assert asyncio.run(as_an_async_trainer())["pulse/version"] == 4
    check_loaded([first, late], as_served(trainer.exported()), 2)
    assert [folder.name for folder in mirror.iterdir()] == ["host-0"]
    first.on_pause = lambda: None
    (tmp_path / "hidden").rename(stream / "versions")

    # Step 1 is already in the stream twice, with other weights.
    trainer.kill()
    resumed = start(Trainer, config, 1)
    manager_of(config, resumed, [first, late]).update_weights(1)
    check_loaded([first, late], initial, 1)
    logs, tracking = [], Tracking("project", "run", default_backend=[])
    tracking.logger["list"] = SimpleNamespace(log=lambda data, step: logs.append(data))
    tracking.log(data={"loss": 1.0}, step=1)
    assert (logs[0]["pulse/version"], logs[0]["loss"]) == (5, 1.0)
    assert [(info.step, info.full) for info in pulse_rl.log(stream)] == [
        (0, True),
        *((step, False) for step in (1, 1, 2, 2, 1)),
    ]
    pulse_rl.pull(stream, tmp_path / "pulled")
    pulled = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "pulled")
    assert bits(pulled.state_dict()) == bits(initial)


def test_with_only_a_stream_the_engines_get_verls_own_bits(model, stream, start):
    config = config_of_the_guide(model, stream, f"~{OPTIONS}.like")
    replica, trainer = start(Replica, config, 1), start(Trainer, config, 1)
    manager = manager_of(config, trainer, [replica])
    for step in range(2):
        trainer.actor.step(1e-6)
        manager.update_weights(step)
        check_loaded([replica], trainer.exported(), step)
    assert {tensor.dtype for tensor in trainer.exported().values()} == {torch.float32}


def test_lora_reaches_the_engines_merged_and_is_refused_otherwise(model, stream, start):
    lora = "actor_rollout_ref.model.lora_rank=4"
    config = config_of_the_guide(model, stream, lora, "actor_rollout_ref.model.lora.merge=True")
    replica, trainer = start(Replica, config, 1), start(Trainer, config, 1)
    manager = manager_of(config, trainer, [replica])
    for step in range(2):
        trainer.actor.step(1e-3)
        metrics = manager.update_weights(step)
        check_loaded([replica], as_served(trainer.exported()), step)
    assert metrics["pulse/share_changed"] > 0

    replica.model_config = config_of_the_guide(model, stream, lora).actor_rollout_ref.model
    with pytest.raises(pulse_rl.UnsupportedError, match=r"lora\.merge=True"):
        manager.update_weights(2)
