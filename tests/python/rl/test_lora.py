"""An adapter that is trained through merged weights, beside PEFT's own."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from pulse_rl import InvalidArgumentError
from pulse_rl._rl.checkpoints import Checkpoints
from pulse_rl._rl.decoding import predict_responses
from pulse_rl._rl.learner import Learner
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.settings import GrpoSettings, LoraSettings, ModelSettings

from .tiny_policy import TEMPERATURE, save_tiny_policy, varied_batch

PROMPTS, RESPONSES = [(3, 4, 5), (6,)], [(7, 8), (9, 10, 11)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_policy(tmp_path_factory.mktemp("model"))


def make_learner(model, weights="master", lr=1e-2, **lora):
    lora = LoraSettings(**{"rank": 4} | lora)
    policy = Policy(model, ModelSettings(weights=weights, device="cpu"), lora=lora)
    return Learner(policy, GrpoSettings(lr=lr), TEMPERATURE)


def trained(learner):
    batch = varied_batch(learner.policy)
    for _ in range(2):
        learner.step(batch)
    return learner


def logits(model):
    return predict_responses(model, PROMPTS, RESPONSES).logits


@pytest.mark.parametrize("lora", [{}, {"alpha": 3, "targets": ("v_proj", "1.mlp.up_proj")}])
def test_peft_loads_a_checkpoint_and_gets_the_same_logits_and_gradients(model, tmp_path, lora):
    learner = trained(make_learner(model, "fp32", **lora))
    Checkpoints(tmp_path).save(2, learner, {})
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    untrained = logits(base)
    peft = PeftModel.from_pretrained(base, tmp_path / "checkpoint-2", is_trainable=True)
    ours, theirs = logits(learner.policy.working), logits(peft.get_base_model())
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert (ours - untrained).abs().max() > 1e-2

    for result in (ours, theirs):
        result.square().sum().backward()
    adapter = learner.policy.adapter
    for side, letter in ((adapter.down, "lora_A"), (adapter.up, "lora_B")):
        expected = [p.grad for name, p in peft.named_parameters() if letter in name]
        assert len(expected) == (3 if lora else 14)
        for parameter, gradient in zip(side, expected, strict=True):
            assert (parameter.grad - gradient).norm() < 1e-4 * gradient.norm()


def test_the_trainer_computes_with_the_rounded_weights_that_workers_get(model):
    learner = trained(make_learner(model, lr=1e-5))
    policy = learner.policy
    served = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    first = logits(served)
    served.load_state_dict({k: v.bfloat16() for k, v in policy.published.state_dict().items()})
    assert torch.equal(logits(policy.working), logits(served))
    assert not torch.equal(logits(served), first)


@pytest.mark.parametrize("change", [{"alpha": 8}, {"targets": ("q_proj",)}, {"rank": 0}, "model"])
def test_a_checkpoint_is_refused_where_it_would_mean_something_else(model, tmp_path, change):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(0, make_learner(model), {})
    if change == "model":
        model, change = save_tiny_policy(tmp_path / "other", seed=1), {}
    with pytest.raises(InvalidArgumentError, match="must stay as"):
        checkpoints.load(0, make_learner(model, **change))
