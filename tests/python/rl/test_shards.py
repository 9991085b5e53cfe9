"""A learner under FSDP2, beside one that holds the whole model."""

import gc
from dataclasses import asdict, replace

import pytest
import torch
from torch_processes import run_ranks
from transformers import Glm4MoeConfig, Qwen3MoeConfig

from pulse_rl import InvalidArgumentError
from pulse_rl._arrays import is_distributed_tensor
from pulse_rl._rl.learner import Learner
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.rollouts import Sampler
from pulse_rl._rl.settings import GrpoSettings, LoraSettings, ModelSettings, SamplingSettings
from pulse_rl._rl.shards import FsdpShards, Shards
from pulse_rl._rl.tasks.arithmetic import Arithmetic

from .tiny_policy import (
    SHAPE,
    TEMPERATURE,
    save_tiny_policy,
    varied_batch,
    with_parameters_made_in_fp32,
)

CPU = torch.device("cpu")


def make_learner(model, shards, weights="fp32", compute="auto", lora=0, kl=0.0):
    settings = ModelSettings(weights=weights, compute=compute, device="cpu")
    policy = Policy(model, settings, lora=LoraSettings(lora), shards=shards)
    return Learner(policy, GrpoSettings(lr=1e-3, kl=kl, batch_tokens=50), TEMPERATURE)


def train_beside_a_whole_model(rank, model, cases):
    for case in cases:
        shards = FsdpShards(CPU)
        whole, sharded = (make_learner(model, one, **case) for one in (Shards(), shards))
        batch = varied_batch(whole.policy)
        # The last has one response to learn from for each of two ranks, and none for the third.
        pair = replace(batch[1], rollouts=batch[1].rollouts[:2], scores=batch[1].scores[:2])
        for groups in (batch, batch, batch[3:], [pair]):
            expected = asdict(whole.step(groups))
            assert asdict(sharded.step(groups)) == pytest.approx(expected, rel=2e-3, abs=1e-3), case
            snapshot = sharded.snapshot()
            if rank == 0:
                found, wanted = snapshot.optimizer["state"], whole.snapshot().optimizer["state"]
                for index, moments in wanted.items():
                    error = (found[index]["exp_avg"] - moments["exp_avg"]).norm()
                    assert error <= 1e-3 * moments["exp_avg"].norm(), case
            # Adam magnifies the rounding of a gradient near zero, so the two start again alike.
            sharded.restore(whole.snapshot() if rank == 0 else None)
        snapshot = sharded.snapshot()
        if rank == 0:
            torch.testing.assert_close(snapshot.weights, whole.snapshot().weights, rtol=0, atol=0)

        prompts = [(3, 4, 5), (6,), (7, 7)][: 2 * rank]
        settings = SamplingSettings(max_new_tokens=4, sampling_batch=2)
        policy = sharded.policy
        ours, theirs = (
            Sampler(one.working, one.tokenizer, Arithmetic(), settings)
            for one in (policy, whole.policy)
        )
        with shards.matching_passes(policy.working):
            assert ours.greedy(prompts) == theirs.greedy(prompts)


@pytest.mark.parametrize(
    "case", [{"weights": "master", "kl": 0.1}, pytest.param({"lora": 4}, marks=pytest.mark.slow)]
)
def test_three_ranks_take_the_steps_that_one_takes(tmp_path, case):
    run_ranks(3, train_beside_a_whole_model, save_tiny_policy(tmp_path), [case])


@pytest.mark.slow
def test_so_does_a_mixture_of_experts(tmp_path):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(num_experts=8, num_experts_per_tok=2, **sizes, **heads, **SHAPE)
    cases = [{}, {"lora": 4, "kl": 0.1}]
    run_ranks(3, train_beside_a_whole_model, save_tiny_policy(tmp_path, config), cases)


def gradient_norms_in_bf16(_, model):
    learners = [make_learner(model, one, "master", "bf16") for one in (Shards(), FsdpShards(CPU))]
    batch = varied_batch(learners[0].policy)
    return [[learner.step(batch).grad_norm for _ in range(2)] for learner in learners]


def test_a_router_may_stay_in_fp32_beside_bf16_layers(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Glm4MoeConfig(n_routed_experts=4, num_experts_per_tok=2, **sizes, **layers, **SHAPE)
    for whole, sharded in run_ranks(2, gradient_norms_in_bf16, save_tiny_policy(tmp_path, config)):
        assert sharded == pytest.approx(whole, rel=0.02)


def follow_the_advice(_, model):
    with pytest.raises(InvalidArgumentError, match=r'layers.0.linear_attn.*compute = "fp32"'):
        make_learner(model, FsdpShards(CPU), "master", "bf16")
    learner = make_learner(model, FsdpShards(CPU), "master", "fp32")
    assert learner.step(varied_batch(learner.policy)).grad_norm > 0


def test_a_layer_of_two_dtypes_is_refused_at_the_start(tmp_path):
    run_ranks(2, follow_the_advice, save_tiny_policy(tmp_path, with_parameters_made_in_fp32()))


def live_bytes():
    gc.collect()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    tensors += [one.grad for one in tensors if one.is_leaf and one.grad is not None]
    with torch.no_grad():
        local = (one.to_local() if is_distributed_tensor(one) else one for one in tensors)
        storages = [one.untyped_storage() for one in local if not one.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def bytes_for_each_weight(rank, model, case):
    batch = varied_batch(make_learner(model, Shards()).policy)
    before, held = live_bytes(), []
    learner = make_learner(model, FsdpShards(CPU), compute="bf16", **case)
    learner.step(batch)
    learner.optimizer.register_step_pre_hook(lambda *_: held.append(live_bytes()))
    learner.step(batch)
    return (held[0] - before) / learner.policy.stored.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "documented"),
    [
        ({"weights": "master"}, 18),
        ({"weights": "master", "kl": 0.1}, 20),
        ({"weights": "bf16"}, 10),
        ({"weights": "master", "lora": 1}, 4),
    ],
)
def test_the_ranks_divide_the_memory_that_the_manual_states(tmp_path, case, documented):
    adapter_share = 2 * 1024 / 75_392 if "lora" in case else 0
    found = run_ranks(2, bytes_for_each_weight, save_tiny_policy(tmp_path), case)
    assert found == pytest.approx([documented / 2 + 16 * adapter_share] * 2, rel=0.02)
