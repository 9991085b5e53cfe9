"""The weight_transfer object under TRL's own AsyncGRPOTrainer."""

import asyncio
import importlib.util
from types import SimpleNamespace

import peft
import pytest
import torch
import trl
from datasets import Dataset
from transformers import Qwen3MoeConfig
from trl.generation import weight_transfer as trl_transfer
from trl.trainer import async_grpo_trainer

import pulse_rl
from pulse_rl.integrations import Follower
from pulse_rl.integrations.trl import PulseWeightTransfer

from .bases import base_options, holds_no_copy
from .following import running
from .mock_rollouts import MockVllmForTrl
from .policy import CONFIG, same_bits
from .real_engines import RealVllm
from .tiny_trainers import (
    QUIET,
    Recorder,
    Reporter,
    pulled,
    reward,
    served,
    tiny_model,
    tiny_tokenizer,
    tiny_trainer,
)


@pytest.fixture(autouse=True)
def no_gpu_name(monkeypatch):
    """TRL asks CUDA for the device's name, for a metric."""
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)


@pytest.fixture(autouse=True)
def no_vllm_package(monkeypatch):
    """TRL always builds its NCCL client, which would refuse to be built without it."""
    if importlib.util.find_spec("vllm") is None:
        monkeypatch.setattr(trl_transfer, "is_vllm_available", lambda: True)


def make_trainer(folder, url, model=None, peft_config=None, **options):
    config = trl.AsyncGRPOConfig(
        str(folder), vllm_server_base_url=url, bf16=False, **QUIET, **options
    )
    prompts = [[{"role": "user", "content": f"w{word} w9"}] for word in range(10, 50)]
    return trl.AsyncGRPOTrainer(
        model or tiny_model(),
        reward,
        config,
        Dataset.from_dict({"prompt": prompts}),
        tiny_tokenizer(),
        peft_config=peft_config,
    )


@pytest.fixture
def engine():
    with MockVllmForTrl() as engine:
        yield engine


@pytest.fixture
def trainer_for(engine, stream, tmp_path):
    """Makes trainers whose weight syncs are TRL's code. Their training loop needs real rollouts."""
    made = []

    def make(transfer_options=None, **options):
        trainer = make_trainer(tmp_path, engine.url, **options)
        transfer_options = {"servers": []} if transfer_options is None else transfer_options
        trainer.weight_transfer = PulseWeightTransfer(stream, trainer, **transfer_options)
        trainer.weight_transfer.init_weight_transfer()
        made.append(trainer)
        return trainer

    yield make
    for trainer in made:
        trainer.weight_transfer.destroy()


@torch.no_grad()
def step_and_sync(trainer):
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter += 1e-5 * torch.randn_like(parameter)
    trainer.state.global_step += 1
    trainer._sync_weight()


def test_a_sync_returns_once_the_server_serves_the_cast_weights(
    trainer_for, engine, stream, tmp_path
):
    trainer = trainer_for({})
    with running(Follower(stream, engine.url, folder=tmp_path / "pulled", poll=0.01)):
        for version in range(3):
            step_and_sync(trainer)
            expected = served(trainer.model)
            del expected["lm_head.weight"]  # Tied, so it is sent once.
            assert engine.holds(expected)
            assert engine.rollout() == (str(version), False)
    assert [(info.step, info.full) for info in pulse_rl.log(stream)] == [
        (1, True),
        (2, False),
        (3, False),
    ]
    assert same_bits(pulled(stream), served(trainer.model))
    assert (tmp_path / "pulled" / "tokenizer.json").exists()


def test_without_wait_only_the_first_sync_is_awaited(trainer_for, engine, stream):
    trainer = trainer_for({"wait": False}, vllm_server_timeout=1)
    with pytest.raises(pulse_rl.TimedOutError, match="pulse-rl follow"):
        step_and_sync(trainer)
    step_and_sync(trainer)
    trainer.weight_transfer.destroy()
    assert len(pulse_rl.log(stream)) == 2


def test_an_outage_at_the_end_costs_only_the_exit_status(trainer_for, faulty_s3, monkeypatch):
    (stream, proxy), marks = faulty_s3, []
    monkeypatch.setenv("PULSE_STORE_BACKOFF", "0.001")
    monkeypatch.setenv("PULSE_STORE_PATIENCE", "0.1")
    monkeypatch.setattr(pulse_rl._core, "fail_at_exit", lambda: marks.append("failed"))
    trainer = trainer_for()
    trainer.weight_transfer = PulseWeightTransfer(stream, trainer, servers=[], wait=False)
    step_and_sync(trainer)
    proxy.inject("503")
    step_and_sync(trainer)
    trainer.weight_transfer.destroy()
    assert marks == ["failed"]


def test_rollouts_count_as_new_only_once_the_server_has_the_version(
    trainer_for, engine, stream, tmp_path
):
    trainer, counts = trainer_for({}), []
    # TRL gives each rollout the count that its worker has when the rollout starts.
    engine.faults["reload_weights"] = lambda: counts.append(trainer.rollout_worker.model_version)
    with running(Follower(stream, engine.url, folder=tmp_path / "pulled", poll=0.01)):
        for syncs in (1, 2, 3):
            step_and_sync(trainer)
            assert trainer.rollout_worker.model_version == trainer.model_version == syncs
    assert counts == [0, 1, 2]


@pytest.mark.parametrize("stale", ["default", "0"])
def test_the_rollout_process_asks_again_for_a_reply_from_older_weights(trainer_for, stale):
    labels = [stale, "1"]

    class Loop:
        config = SimpleNamespace(vllm_server_timeout=60)

        async def _post(self, path, payload, timeout):
            assert payload["return_weight_versions"]
            return {"choices": [{"weight_versions": [{"version": labels.pop(0)}]}]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trl.AsyncGRPOTrainer, "loop_cls", Loop)
        trainer = trainer_for()
    step_and_sync(trainer)
    step_and_sync(trainer)
    reply = asyncio.run(trainer.rollout_worker._loop_cls()._post("/v1/completions", {}, 1))
    assert reply["choices"][0]["weight_versions"] == [{"version": "1"}]


def test_only_wait_needs_a_server_that_names_the_weights_of_a_reply(trainer_for, engine):
    engine.release = "0.30.0"
    trainer_for({"wait": False})
    with pytest.raises(pulse_rl.UnsupportedError, match=r"vLLM 0\.30\.0"):
        trainer_for()


def test_the_trainers_loggers_get_the_figures(trainer_for, stream):
    trainer = trainer_for()
    reporter = Reporter(trainer)
    step_and_sync(trainer)
    step_and_sync(trainer)
    trainer.log({"loss": 1.0})
    (log,), info = reporter.logs, pulse_rl.log(stream)[1]
    assert (log["pulse/bytes"], log["pulse/share_changed"]) == (info.bytes, info.share_changed)
    assert log["pulse/held_seconds"] > 0 and log["pulse/lag_seconds"] > 0


def test_a_server_in_fp16_gets_the_master_weights_rounded_once(trainer_for, engine, stream):
    engine.dtype = "torch.float16"
    trainer = trainer_for()
    step_and_sync(trainer)
    assert same_bits(pulled(stream), trainer.model.half().state_dict())


def test_buffers_are_sent_uncast(trainer_for, stream):
    model = tiny_model()
    buffers = {"bias_table": torch.randn(5), "routes": torch.arange(4)}
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    step_and_sync(trainer_for(model=model))
    with pulse_rl.Subscriber(stream) as subscriber, subscriber.stage() as update:
        assert same_bits({name: update.tensor(name) for name in buffers}, buffers)
        assert update.aliases == {"lm_head.weight": "model.embed_tokens.weight"}


def test_fused_experts_are_sent_as_a_checkpoint_has_them(trainer_for, stream):
    sizes = {name: size for name, size in CONFIG.items() if type(size) is int}
    config = Qwen3MoeConfig(**sizes, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=16)
    trainer = trainer_for(model=tiny_model(config))
    step_and_sync(trainer)
    with pulse_rl.Subscriber(stream) as subscriber, subscriber.stage() as update:
        assert "model.layers.0.mlp.experts.1.up_proj.weight" in [
            info.name for info in update.layout
        ]
    assert same_bits(pulled(stream), served(trainer.model))


def test_lora_is_sent_merged(trainer_for, stream):
    trainer = trainer_for(
        peft_config=peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    step_and_sync(trainer)
    trainer.weight_transfer.destroy()
    assert same_bits(pulled(stream), served(trainer.model.merge_and_unload()))
    assert not same_bits(pulled(stream), served(tiny_model()))


@pytest.mark.parametrize("failure", ["a wrong name", "a missing key"])
def test_the_iterator_is_drained_even_if_publishing_fails(trainer_for, stream, tmp_path, failure):
    trainer = trainer_for()
    options = {"key": tmp_path / "absent"} if failure == "a missing key" else {}
    transfer = PulseWeightTransfer(stream, trainer, **options)
    pairs = iter([("unknown", torch.ones(1)), *trainer._streaming_iter()])
    with pytest.raises(pulse_rl.PulseError):
        transfer.send_weights(pairs)
    transfer.destroy()
    assert next(pairs, None) is None


def test_trainers_that_would_never_call_it_are_refused(trainer_for, stream, tmp_path):
    with pytest.raises(pulse_rl.InvalidArgumentError, match="PulseCallback"):
        PulseWeightTransfer(stream, tiny_trainer(tmp_path, []))
    trainer = trainer_for()
    trainer._lora_sync = True
    with pytest.raises(pulse_rl.UnsupportedError, match="--enable-lora"):
        PulseWeightTransfer(stream, trainer)


class PlainAttention:
    """For FlashAttention, which has no CPU build."""

    @staticmethod
    def flash_attn_varlen_func(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
        outputs = []
        for segment in range(len(cu_seqlens_q) - 1):
            own = query[cu_seqlens_q[segment] : cu_seqlens_q[segment + 1]]
            path = slice(cu_seqlens_k[segment], cu_seqlens_k[segment + 1])
            mask = torch.ones(len(own), len(key[path]), dtype=torch.bool).tril(
                len(key[path]) - len(own)
            )
            heads_first = (part.transpose(0, 1) for part in (own, key[path], value[path]))
            output = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, mask, scale=softmax_scale, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)


@pytest.mark.vllm
def test_a_whole_run_trains_on_the_rollouts_of_a_real_vllm(stream, tmp_path, monkeypatch):
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda *_: PlainAttention)
    base = tmp_path / "base"
    options = ["--weight-transfer-config", '{"backend": "pulse"}', "--no-skip-tokenizer-init"]
    engine = RealVllm(tmp_path, *options, checkpoint=base)
    model, recorder = tiny_model(), Recorder()
    model.config.name_or_path = base
    for part in (tiny_model().bfloat16(), tiny_tokenizer()):
        part.save_pretrained(base)
    with engine, running(Follower(stream, engine.url, poll=0.1)):
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 2}
        sizes |= {"max_concurrent_rollouts": 4, "token_budget": 24}
        trainer = make_trainer(
            tmp_path, engine.url, model, max_steps=3, learning_rate=1e-5, **sizes
        )
        trainer.add_callback(recorder)
        trainer.weight_transfer = PulseWeightTransfer(stream, trainer)
        trainer.train()
        last = recorder.steps[3]
        assert engine.holds({name: last[name] for name in last.keys() - {"lm_head.weight"}})
        assert not engine.call_workers("pulse_status")[0]["last_load"]["reloaded"]
    versions = pulse_rl.log(stream)
    assert [info.step for info in versions] == [0, 1, 2, 3]
    assert all(0 < info.share_changed < 0.5 for info in versions[1:])


def test_a_base_is_not_uploaded(trainer_for, stream, tmp_path):
    weights = served(tiny_model())
    del weights["lm_head.weight"]
    trainer_for({"servers": [], "base": base_options(tmp_path, weights)["base"]})._sync_weight()
    assert holds_no_copy(stream, weights)
