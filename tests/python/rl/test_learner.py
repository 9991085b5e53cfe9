import copy
import math
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from pulse_rl import PulseError
from pulse_rl._rl.decoding import padded
from pulse_rl._rl.learner import Learner
from pulse_rl._rl.loss import advantages
from pulse_rl._rl.policy import Policy
from pulse_rl._rl.settings import GrpoSettings, ModelSettings, SamplingSettings

from .tiny_policy import TEMPERATURE, save_tiny_policy, varied_batch


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_tiny_policy(tmp_path_factory.mktemp("model"))


def make_learner(folder, weights="fp32", compute="auto", device="cpu", **grpo):
    policy = Policy(folder, ModelSettings(weights=weights, compute=compute, device=device))
    return Learner(policy, GrpoSettings(**grpo), TEMPERATURE)


def plain_logprobs(model, prompt, response):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(response)), list(response)].tolist()


def trl_loss(model, reference, tokenizer, groups, kl, folder):
    config = GRPOConfig(
        str(folder),
        loss_type="grpo",
        epsilon=0.2,
        epsilon_high=0.28,
        temperature=TEMPERATURE,
        bf16=False,
        use_cpu=True,
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        lambda completions, **_: [0.0] * len(completions),
        config,
        Dataset.from_dict({"prompt": ["1"]}),
        processing_class=tokenizer,
    )
    trainer.beta = kl  # In the configuration it would make TRL load a reference of its own.
    prompts = [group.prompt for group in groups for _ in group.rollouts]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    cpu = torch.device("cpu")
    inputs = {
        "prompt_ids": padded(prompts, cpu, left=True),
        "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], cpu, left=True),
        "completion_ids": padded([rollout.tokens for rollout in rollouts], cpu),
        "completion_mask": padded([[1] * len(rollout.tokens) for rollout in rollouts], cpu),
        "old_per_token_logps": padded([rollout.logprobs for rollout in rollouts], cpu),
        "advantages": torch.tensor(
            [a for group in groups for a in advantages([s.reward for s in group.scores])]
        ),
    }
    rows = [plain_logprobs(reference, p, r.tokens) for p, r in zip(prompts, rollouts, strict=True)]
    inputs["ref_per_token_logps"] = padded(rows, cpu)
    return trainer.compute_loss(model.eval(), inputs)


@pytest.mark.parametrize(("kl", "batch_tokens"), [(0.0, 4096), (0.0, 40), (0.3, 100)])
def test_the_loss_and_its_gradient_agree_with_trl(model_folder, tmp_path, kl, batch_tokens):
    learner = make_learner(model_folder, kl=kl, batch_tokens=batch_tokens, lr=2e-3)
    policy = learner.policy
    reference = copy.deepcopy(policy.working)
    groups = varied_batch(policy)
    for _ in range(2):  # Off policy, so that the ratio, the clip and the KL term all count.
        learner.step(groups)
    model = copy.deepcopy(policy.working)

    loss, measured_kl, clipped = learner.accumulate_gradients(groups)
    expected = trl_loss(model, reference, policy.tokenizer, groups, kl, tmp_path)
    expected.backward()

    assert 0.05 < clipped < 0.7
    assert (measured_kl > 0.01) == bool(kl)
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for ours, theirs in zip(policy.stored.parameters(), model.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm()


def test_advantages_use_the_population_deviation():
    assert advantages([0, 0, 0, 1]) == pytest.approx([-(3**-0.5)] * 3 + [3**0.5])
    assert advantages([0.7 + 0.15 + 0.15, 0.15 + 0.15 + 0.7, 1.0]) == [0, 0, 0]


def test_the_defaults_are_the_papers():
    grpo, sampling = GrpoSettings(), SamplingSettings()
    assert (grpo.lr, grpo.betas, grpo.weight_decay, grpo.kl) == (3e-6, (0.9, 0.99), 0, 0)
    assert (grpo.clip_low, grpo.clip_high) == (0.2, 0.28)
    assert (sampling.prompts, sampling.rollouts, sampling.temperature) == (32, 16, 1)


def served(policy):
    weights = torch.cat([p.detach().flatten() for p in policy.stored.parameters()])
    return weights.to(policy.served_dtype)


NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("weights", "compute", "device", "least", "most"),
    [
        ("bf16", "fp32", "cpu", 0.85, 0.99),
        ("master", "bf16", "cpu", 0.85, 0.99),
        ("fp32", "fp32", "cpu", 0, 0.05),
        pytest.param("master", "auto", "cuda", 0.85, 0.99, marks=NEEDS_CUDA),
    ],
)
def test_sparsity_counts_the_served_weights_that_did_not_change(
    model_folder, weights, compute, device, least, most
):
    # This rate also suits the wider random weights that transformers 5.8 gives the tiny model.
    learner = make_learner(model_folder, weights, compute, device, lr=5e-6)
    groups = varied_batch(learner.policy)
    for _ in range(3):
        before = served(learner.policy)
        report = learner.step(groups)
        unchanged = (before == served(learner.policy)).double().mean().item()
        assert report.weight_sparsity == pytest.approx(unchanged, abs=1e-9)
        assert least <= unchanged <= most
        assert report.gradient_sparsity < 0.01


def test_master_gradients_are_summed_in_fp32(model_folder):
    learner = make_learner(model_folder, "master", "bf16", batch_tokens=1)
    learner.accumulate_gradients(varied_batch(learner.policy))
    gradient = learner.policy.stored.get_input_embeddings().weight.grad
    assert (gradient != gradient.bfloat16().float()).float().mean() > 0.5


def test_a_batch_with_nothing_to_learn_has_a_zero_gradient(model_folder):
    learner = make_learner(model_folder)
    report = learner.step(varied_batch(learner.policy)[3:])
    assert (report.gradient_sparsity, report.weight_sparsity, report.grad_norm) == (1, 1, 0)


@pytest.mark.parametrize(("max_ratio", "least", "most"), [(None, 1e6, math.inf), (10, 0.5, 2)])
def test_max_ratio_keeps_one_rollout_from_taking_over(model_folder, max_ratio, least, most):
    honest = make_learner(model_folder, max_ratio=max_ratio)
    group, *others = varied_batch(honest.policy)
    first, *rest = group.rollouts
    forged = replace(first, logprobs=(-30.0,) * len(first.tokens))
    batch = [replace(group, rollouts=(forged, *rest)), *others]
    norm = make_learner(model_folder, max_ratio=max_ratio).step(batch).grad_norm
    assert least < norm / honest.step([group, *others]).grad_norm < most


def test_a_gradient_that_is_not_finite_leaves_the_weights_alone(model_folder):
    learner = make_learner(model_folder)
    good = varied_batch(learner.policy)[1]
    rollouts = [replace(r, logprobs=(math.nan,) * len(r.tokens)) for r in good.rollouts]
    before = served(learner.policy)
    with pytest.raises(PulseError, match="norm is nan"):
        learner.step([replace(good, rollouts=tuple(rollouts))])
    assert torch.equal(before, served(learner.policy))
    assert math.isfinite(learner.step([good]).grad_norm)
