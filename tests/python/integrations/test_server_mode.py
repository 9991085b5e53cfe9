"""TRL's GRPOTrainer under `with_pulse`, with a mock vLLM. tests/frameworks/trl has the real one."""

import importlib.util
import json
import os
from importlib import metadata
from pathlib import Path

import peft
import pytest
import requests
import torch
import trl
from torch_processes import run_ranks
from transformers import Qwen3MoeConfig, TrainerCallback
from trl.generation import vllm_client, vllm_generation

import pulse_rl
from pulse_rl.integrations import EngineError, Follower, wait_until_served
from pulse_rl.integrations.trl import with_pulse

from .bases import base_options, holds_no_copy
from .following import running
from .mock_rollouts import MockVllmForTrl
from .policy import CONFIG, same_bits
from .tiny_trainers import (
    Recorder,
    Reporter,
    own_rollouts,
    pulled,
    served,
    server_mode_trainer,
    stored,
    tiny_model,
)


def pretend_vllm_is_installed(set_attribute):
    """TRL asks for it, though in server mode it uses only its NCCL."""
    if importlib.util.find_spec("vllm") is None:
        for module in (vllm_client, vllm_generation):
            set_attribute(module, "is_vllm_available", lambda min_version=None: True)


@pytest.fixture
def engine(monkeypatch):
    pretend_vllm_is_installed(monkeypatch.setattr)
    with MockVllmForTrl() as engine:
        yield engine


@pytest.fixture
def follower(engine, stream, tmp_path):
    with running(Follower(stream, engine.url, folder=tmp_path / "pulled", poll=0.01)) as follower:
        yield follower


@pytest.fixture
def trainer_for(engine, stream, tmp_path):
    def make(kind=trl.GRPOTrainer, pulse=None, **options):
        kind = with_pulse(kind, stream, **pulse or {})
        return server_mode_trainer(kind, tmp_path, engine.url, **options)

    return make


def train(trainer, *arguments):
    """Returns what should be served after each step."""
    trainer.add_callback(recorder := Recorder())
    trainer.train(*arguments)
    return recorder.steps


def generated_with(engine, weights):
    found = [each.weights for each in engine.generated]
    return len(found) == len(weights) and all(map(same_bits, found, map(stored, weights)))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_each_step_generates_with_the_weights_of_the_last(
    trainer_for, engine, follower, stream, kind
):
    classes = getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")
    steps = train(trainer_for(classes[0], config_class=classes[1], beta=0.0))
    assert not same_bits(steps[1], steps[2])
    assert generated_with(engine, [steps[0], steps[1], steps[2]])
    found = [(info.step, info.full) for info in pulse_rl.log(stream)]
    assert found == [(0, True), (1, False), (2, False), (3, False)]
    assert same_bits(pulled(stream), steps[3])


def test_a_version_is_a_whole_model(trainer_for, follower, stream, tmp_path):
    steps = train(trainer_for(max_steps=1))
    pulse_rl.pull(stream, tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "bfloat16")
    assert (tmp_path / "model/tokenizer.json").exists()
    worker = tiny_model().bfloat16()
    with pulse_rl.Subscriber(stream) as subscriber, subscriber.stage() as update:
        update.apply_to(worker)
    assert same_bits(worker.state_dict(), steps[1])


def test_the_trainers_loggers_get_the_figures(trainer_for, follower, stream):
    trainer = trainer_for()
    reporter = Reporter(trainer)
    trainer.train()
    for log, info in zip(reporter.logs, pulse_rl.log(stream)[:3], strict=True):
        assert (log["pulse/bytes"], log["pulse/share_changed"]) == (info.bytes, info.share_changed)
        assert log["pulse/held_seconds"] > 0 and log["pulse/lag_seconds"] > 0
        assert log["pulse/lag_versions"] == 0


def test_a_resumed_run_takes_the_server_back_to_its_checkpoint(
    trainer_for, engine, follower, stream, tmp_path
):
    first = train(trainer_for(save_strategy="steps", save_steps=1))
    engine.generated.clear()
    second = train(trainer_for(), str(tmp_path / "checkpoint-1"))
    assert generated_with(engine, [first[1], second[2]])
    assert [info.step for info in pulse_rl.log(stream)] == [0, 1, 2, 3, 1, 2, 3]
    assert not any(info.full for info in pulse_rl.log(stream)[1:])


def test_a_step_that_repeats_with_other_weights_is_synced_again(trainer_for, engine, follower):
    trainer = trainer_for(max_steps=1)
    before = served(trainer.model)
    after = train(trainer)[1]
    trainer.train()
    assert not same_bits(before, after) and generated_with(engine, [before, after])


def test_lora_is_merged_even_for_a_server_that_takes_adapters(
    trainer_for, engine, follower, stream
):
    engine.lora = {"max_lora_rank": 64, "max_loras": 4}
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    trainer = trainer_for(peft_config=config, max_steps=2, learning_rate=1e-3)
    trainer.train()
    assert not engine.adapters
    assert not same_bits(*(each.weights for each in engine.generated))
    assert same_bits(pulled(stream), served(trainer.model.merge_and_unload()))


def test_fused_experts_load_from_a_version(trainer_for, engine, stream, tmp_path):
    sizes = {name: size for name, size in CONFIG.items() if type(size) is int}
    config = Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=16)
    model = tiny_model(config)
    engine.started_on(served(model))
    with running(Follower(stream, engine.url, folder=tmp_path / "pulled", poll=0.01)):
        steps = train(trainer_for(model=model, max_steps=1))
    assert same_bits(pulled(stream), steps[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_master_weights_are_cast_to_the_servers_dtype(trainer_for, engine, follower, stream, dtype):
    engine.dtype = str(dtype)
    trainer = trainer_for(max_steps=1)
    trainer.train()
    assert same_bits(pulled(stream), trainer.model.to(dtype).state_dict())


def test_a_rollout_from_a_server_that_has_just_restarted_is_not_trained_on(
    trainer_for, engine, follower
):
    def restart_and_answer():
        """As if the follower had not polled between the restart and the request."""
        if len(engine.generated) != 1:
            return None
        engine.generated.append(None)
        engine.restart()
        choice = {"token_ids": "unusable", "weight_versions": [{"version": "default"}]}
        return 200, {"choices": [choice]}

    engine.faults["v1_completions"] = restart_and_answer
    steps = train(trainer_for())
    assert engine.generated[1] is None
    assert same_bits(engine.generated[-2].weights, stored(steps[1]))
    assert same_bits(engine.generated[-1].weights, stored(steps[2]))


def restart_and_catch_up(engine):
    """Afterwards only its id shows that the server has had other weights."""
    version = int(engine.label)
    engine.restart()
    wait_until_served(engine.url, version)


@pytest.mark.parametrize("request_fails", [False, True])
def test_a_rollout_func_is_called_again_after_a_restart(
    trainer_for, engine, follower, request_fails
):
    calls = []

    def rollout_func(prompts, trainer):
        calls.append(list(prompts))
        if len(calls) != 2:
            return own_rollouts(engine.url, prompts, trainer)
        prompts.clear()
        restart_and_catch_up(engine)
        if request_fails:
            raise ConnectionError
        return {}  # TRL would refuse it.

    steps = train(trainer_for(rollout_func=rollout_func, max_steps=2))
    assert len(calls) == 3 and calls[1] == calls[2]
    assert generated_with(engine, [steps[0], steps[1]])


def test_a_rollout_func_that_fails_by_itself_is_not_called_again(trainer_for, follower):
    trainer, calls = trainer_for(), []
    trainer.rollout_func = lambda *_: calls.append(1) or 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert calls == [1]


def test_a_rollout_func_is_not_called_again_once_a_server_was_given_up_on(
    trainer_for, engine, follower
):
    def as_through_trls_client(prompts, trainer):
        engine.instance += "-another"
        raise pulse_rl.TimedOutError("there is no rollout")

    with pytest.raises(pulse_rl.TimedOutError, match="no rollout"):
        trainer_for(rollout_func=as_through_trls_client).train()


def test_a_rollout_func_needs_servers_that_can_be_checked(trainer_for, engine, follower):
    def as_behind_a_load_balancer(prompts, trainer):
        engine.instance += "-another"

    with pytest.raises(EngineError, match="load balancer"):
        trainer_for(rollout_func=as_behind_a_load_balancer).train()
    with pytest.raises(pulse_rl.InvalidArgumentError, match="name the servers"):
        trainer_for(rollout_func=as_behind_a_load_balancer, pulse={"servers": []}).train()


def test_a_server_that_cannot_name_the_weights_of_a_reply_is_refused(trainer_for, engine):
    engine.release = "0.30.0"
    with pytest.raises(pulse_rl.UnsupportedError, match=r"vLLM 0\.34, .* vLLM 0\.30\.0"):
        trainer_for()


def test_a_server_that_is_down_for_longer_than_trl_retries_is_waited_for(
    trainer_for, engine, follower
):
    trainer, failures = trainer_for(max_steps=1), [(None, "")]
    for adapter in trainer.vllm_generation.vllm_client.session.adapters.values():
        adapter.max_retries = adapter.max_retries.new(total=0)
    engine.faults["v1_completions"] = lambda: failures.pop() if failures else None
    assert trainer.train().global_step == 1 and not failures


def test_a_server_that_stays_behind_stops_the_training(trainer_for, engine):
    engine.label = "0"
    trainer = trainer_for(pulse={"servers": []}, vllm_server_timeout=0.1)
    with pytest.raises(pulse_rl.TimedOutError, match=r"version 1: .* the weights '0'"):
        trainer.train()


def test_a_server_without_a_follower_is_named(trainer_for, engine):
    with pytest.raises(pulse_rl.TimedOutError, match=f"{engine.url} .*pulse-rl follow"):
        trainer_for(vllm_server_timeout=0.1).train()
    assert not engine.generated


def test_the_wait_for_servers_can_have_a_limit_of_its_own(trainer_for, engine):
    with pytest.raises(pulse_rl.TimedOutError, match="does not serve version 0"):
        trainer_for(pulse={"server_timeout": 0}).train()


def test_a_run_can_start_again_after_a_crash(trainer_for, follower, stream):
    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            raise MemoryError

    crashed = trainer_for()
    crashed.add_callback(Crash())
    with pytest.raises(MemoryError):
        crashed.train()
    trainer_for(max_steps=1).train()
    assert [info.step for info in pulse_rl.log(stream)] == [0, 0, 1]


@pytest.mark.parametrize("options", [{"use_vllm": False}, {"vllm_mode": "colocate"}])
def test_other_modes_are_refused(trainer_for, options):
    with pytest.raises(pulse_rl.InvalidArgumentError, match='vllm_mode="server"'):
        trainer_for(**options)


def test_a_quantised_server_needs_a_transform(trainer_for, engine):
    engine.quantization = "fp8"
    with pytest.raises(pulse_rl.UnsupportedError, match="BlockFp8"):
        trainer_for()


def test_a_server_that_quantises_as_it_loads_takes_bf16(trainer_for, engine, follower, stream):
    engine.quantization = "fp8_per_tensor"
    steps = train(trainer_for(pulse={"dtype": "bfloat16"}, max_steps=1))
    assert same_bits(pulled(stream), steps[1])


@pytest.mark.parametrize("option", ["anchors_every", "group", "merge_adapters"])
def test_bad_options_are_refused_before_the_model_is_loaded(stream, option):
    with pytest.raises(pulse_rl.InvalidArgumentError, match=option):
        with_pulse(trl.GRPOTrainer, stream, **{option: None})


def test_another_release_of_trl_is_refused(stream, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "1.22.0")
    with pytest.raises(pulse_rl.UnsupportedError, match=r"trl 1\.20, 1\.21, and this is trl 1\.22"):
        with_pulse(trl.GRPOTrainer, stream)


def test_trl_is_left_as_it_was(trainer_for, engine, tmp_path):
    trainer_for()
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        server_mode_trainer(trl.GRPOTrainer, tmp_path, engine.url)


def train_as_one_rank(rank, folder, url):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    pretend_vllm_is_installed(setattr)
    kind = with_pulse(trl.GRPOTrainer, Path(folder, "stream"))
    trainer = server_mode_trainer(kind, folder, url, ddp_backend="gloo", max_steps=2)
    steps = train(trainer)
    assert trainer.args.world_size == 2
    if rank == 0:
        assert same_bits(pulled(Path(folder, "stream")), steps[2])


@pytest.mark.slow
def test_only_the_main_process_publishes(engine, follower, stream, tmp_path):
    run_ranks(2, train_as_one_rank, tmp_path, engine.url)
    assert [info.step for info in pulse_rl.log(stream)] == [0, 1, 2]
    assert [each.label for each in engine.generated] == ["0", "1"]


def roll_out_as_one_rank(rank, folder, url):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    pretend_vllm_is_installed(setattr)
    seen = []

    def rollout_func(prompts, trainer):
        seen.append(requests.get(f"{url}/weight_info").json()["weight_version"])
        torch.distributed.barrier()
        if (rank, len(seen)) == (1, 2):
            requests.post(f"{url}/restart")
            raise ConnectionError
        return own_rollouts(url, prompts, trainer)

    kind = with_pulse(trl.GRPOTrainer, Path(folder, "stream"))
    options = {"ddp_backend": "gloo", "max_steps": 2, "rollout_func": rollout_func}
    server_mode_trainer(kind, folder, url, **options).train()
    return seen


@pytest.mark.slow
def test_every_rank_waits_for_the_version_and_repeats_its_rollout_func(engine, follower, tmp_path):
    engine.route_restart = lambda: engine.restart() or ""
    assert run_ranks(2, roll_out_as_one_rank, tmp_path, engine.url) == [["0", "1", "1"]] * 2


def test_a_base_is_not_uploaded(trainer_for, engine, stream, tmp_path):
    weights = stored(served(tiny_model()))
    trainer = trainer_for(pulse={"servers": [], "base": base_options(tmp_path, weights)["base"]})
    trainer.vllm_generation.sync_weights()
    assert holds_no_copy(stream, weights)
